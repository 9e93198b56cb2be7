/* SPDX-License-Identifier: BSD-3-Clause */
/* Takes a handle from an argument, a file or standard input. No message repeats a handle, even a damaged one. */
#include "command.h"
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_TEXT = 4096 };
static const char PREFIX[] = "p2prma-";

bool is_standard_stream(const char *name)
{
	return strcmp(name, "-") == 0;
}

/* A terminal or a pipe from expose stays open, so this does not wait for the end once it has a whole line. */
static p2prma_handle read_handle(int fd, const char *name)
{
	char text[MAX_TEXT + 1] = "";
	p2prma_handle handle;
	size_t length = 0;
	ssize_t count;

	while (length < MAX_TEXT && (count = read_some(fd, text + length, MAX_TEXT - length)) != 0) {
		if (count < 0)
			err(EXIT_FAILURE, "%s", name);
		length += count;
		if (text[length - 1] == '\n' && strcasestr(text, PREFIX))
			break;
	}
	if (length == 0)
		errx(EXIT_FAILURE, "%s is empty: expected a handle", name);
	if (strlen(text) < length)
		errx(EXIT_FAILURE, "%s is binary or UTF-16: expected a handle saved as ASCII or UTF-8", name);
	if (length == MAX_TEXT)
		errx(EXIT_FAILURE, "%s is too long to be a handle", name);
	if (p2prma_handle_parse(text, &handle) < 0)
		errx(EXIT_FAILURE, "%s: %s", name, p2prma_last_error());
	return handle;
}

/* As opposed to a file's name: it has the prefix and then only digits, or a long run of digits anywhere. */
static bool looks_like_handle(const char *argument)
{
	static const char digits[] = "0123456789abcdefABCDEF";
	enum { LONG_RUN = 32 };
	const char *after_prefix = strncasecmp(argument, PREFIX, strlen(PREFIX)) ? nullptr : argument + strlen(PREFIX);

	if (after_prefix && !after_prefix[strspn(after_prefix, digits)])
		return true;
	for (; *argument; argument++)
		if (strspn(argument, digits) >= LONG_RUN)
			return true;
	return false;
}

p2prma_handle handle_from(const char *argument)
{
	p2prma_handle handle;

	if (is_standard_stream(argument)) {
		if (isatty(STDIN_FILENO))
			warnx("paste the handle and press Enter");
		return read_handle(STDIN_FILENO, "standard input");
	}
	/* A handle's text is longer than a file's name can be, so nothing is both. */
	if (p2prma_handle_parse(argument, &handle) == 0)
		return handle;

	int fd = open(argument, O_RDONLY | O_CLOEXEC);

	if (fd < 0 && (errno == ENOENT || errno == ENAMETOOLONG) && !strchr(argument, '/') &&
	    looks_like_handle(argument))
		errx(EXIT_FAILURE, "%s", p2prma_last_error());
	if (fd < 0)
		err(EXIT_FAILURE, "can't read a handle from '%s'", argument);
	handle = read_handle(fd, argument);
	close(fd);
	return handle;
}
