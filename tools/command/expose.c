/* SPDX-License-Identifier: BSD-3-Clause */
/* expose: a mapped file as a region. The library serves it while this thread waits for a signal. */
#include "command.h"
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

static char *fault_message;

/* The mapping gives no other sign. Peers then learn that the owner has gone. */
static void report_fault(int)
{
	[[maybe_unused]] ssize_t written = write(STDERR_FILENO, fault_message, strlen(fault_message));

	_exit(EXIT_FAILURE);
}

/* A store to a mapped hole has no way to fail, so the disk's blocks are taken now. */
static void fill_holes(int fd, const char *name, const struct stat *status)
{
	const off_t holes = status->st_size - status->st_blocks * S_BLKSIZE;
	struct statvfs disk;

	if (!status->st_size || (holes <= 0 && lseek(fd, 0, SEEK_HOLE) == status->st_size))
		return;
	/* A reservation that fails halfway may keep what it took. A disk with no size has no limit. */
	if (fstatvfs(fd, &disk) == 0 && disk.f_blocks && holes > 0 && (size_t)holes / disk.f_frsize > disk.f_bavail)
		errno = ENOSPC;
	else
		errno = posix_fallocate(fd, 0, status->st_size);
	if (errno)
		err(EXIT_FAILURE, "can't reserve room for peers to write all %jd bytes of %s",
		    (intmax_t)status->st_size, name);
}

/* An empty file can't be mapped, and gives nullptr. */
static void *map_file(const char *name, bool writable, size_t *length)
{
	/* O_NONBLOCK, or a FIFO would hang before it could be refused. */
	int fd = open(name, (writable ? O_RDWR : O_RDONLY) | O_NONBLOCK | O_CLOEXEC);
	struct stat status;
	void *data = nullptr;

	if (fd < 0 || fstat(fd, &status) < 0)
		err(EXIT_FAILURE, "%s", name);
	if (!S_ISREG(status.st_mode))
		errx(EXIT_FAILURE, "%s is not a regular file", name);
	if (writable)
		fill_holes(fd, name, &status);
	*length = status.st_size;
	if (*length)
		data = mmap(nullptr, *length, writable ? PROT_READ | PROT_WRITE : PROT_READ, MAP_SHARED, fd, 0);
	else
		warnx("%s is empty, and a region can't grow", name);
	if (data == MAP_FAILED)
		err(EXIT_FAILURE, "can't map %s", name);
	close(fd);
	return data;
}

void run_expose(const struct request *request)
{
	char text[P2PRMA_HANDLE_TEXT_SIZE];
	p2prma_context *context;
	p2prma_region *region;
	p2prma_handle handle;
	sigset_t endings;
	size_t length;
	int ending;
	void *data = map_file(request->file, request->writable, &length);

	if (asprintf(&fault_message,
		     "%s: can't serve %s any longer: it was truncated, or its disk is full or failing\n",
		     program_invocation_short_name, request->file) < 0)
		err(EXIT_FAILURE, "malloc");
	signal(SIGBUS, report_fault);
	sigemptyset(&endings);
	sigaddset(&endings, SIGINT);
	sigaddset(&endings, SIGTERM);
	sigprocmask(SIG_BLOCK, &endings, nullptr);

	check(p2prma_context_open(request->options, &context));
	check(p2prma_region_register(context, data, length, P2PRMA_READ | (request->writable ? P2PRMA_WRITE : 0),
				     &region));
	check(p2prma_region_export(region, &handle));
	check(p2prma_handle_format(&handle, text, sizeof(text)));
	if (puts(text) == EOF || fflush(stdout) == EOF)
		err(EXIT_FAILURE, "standard output");
	if (!request->quiet && isatty(STDERR_FILENO))
		warnx("serving %s (%zu bytes, %s); Ctrl-C stops", request->file, length,
		      request->writable ? "writable" : "read-only");

	sigwait(&endings, &ending);
	sigprocmask(SIG_UNBLOCK, &endings, nullptr); /* a second one ends a slow write-back */
	check(p2prma_context_close(context));
	if (request->writable && data && msync(data, length, MS_SYNC) < 0)
		err(EXIT_FAILURE, "can't write back %s", request->file);
}
