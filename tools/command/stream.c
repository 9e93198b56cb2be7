/* SPDX-License-Identifier: BSD-3-Clause */
/* Standard streams, however the parent left them. O_NONBLOCK is shared with it, so it is waited out, not cleared. */
#include "command.h"
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static bool became_ready(int fd, short event)
{
	return errno == EAGAIN && TEMP_FAILURE_RETRY(poll(&(struct pollfd){.fd = fd, .events = event}, 1, -1)) > 0;
}

ssize_t read_some(int fd, void *bytes, size_t length)
{
	ssize_t count;

	while ((count = read(fd, bytes, length)) < 0 && became_ready(fd, POLLIN))
		continue;
	return count;
}

bool write_all(int fd, const char *bytes, size_t length)
{
	for (size_t done = 0; done < length;) {
		ssize_t count = write(fd, bytes + done, length - done);

		if (count >= 0)
			done += count;
		else if (!became_ready(fd, POLLOUT))
			return false;
	}
	return true;
}

static ssize_t write_standard_output(void *, const char *bytes, size_t length)
{
	return write_all(STDOUT_FILENO, bytes, length) ? (ssize_t)length : 0;
}

void prepare_standard_streams(void)
{
	/* A file that took a closed one's number would receive its messages. This placeholder fails as that would. */
	for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
		if (fcntl(fd, F_GETFD) < 0 && open("/", O_PATH) < 0)
			err(EXIT_FAILURE, "can't reserve descriptor %d", fd);

	FILE *patient = fopencookie(nullptr, "w", (cookie_io_functions_t){.write = write_standard_output});

	if (!patient)
		err(EXIT_FAILURE, "standard output");
	stdout = patient;
}
