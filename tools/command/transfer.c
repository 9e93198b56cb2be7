/* SPDX-License-Identifier: BSD-3-Clause */
/* get and put. Two buffers take turns, so that one is on the network while the other is read or written here. */
#include "command.h"
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

constexpr size_t CHUNK = 1 << 20;

struct transfer {
	const struct request *request;
	p2prma_context *context;
	p2prma_queue *queue;
	p2prma_remote *remote;
	char *buffers;
	size_t length; /* as asked, or to the region's end */
};

static void open_transfer(struct transfer *transfer, const struct request *request)
{
	p2prma_handle handle = handle_from(request->handle);
	p2prma_region *buffers;

	transfer->request = request;
	check(p2prma_context_open(request->options, &transfer->context));
	check(p2prma_remote_import(transfer->context, &handle, &transfer->remote));
	check(p2prma_queue_open(transfer->context, &transfer->queue));
	/* As a region they are pinned once, not for each chunk. */
	check(p2prma_region_alloc(transfer->context, 2 * CHUNK, 0, &buffers));
	transfer->buffers = p2prma_region_data(buffers);

	size_t size = p2prma_remote_length(transfer->remote);

	if (request->offset > size)
		errx(EXIT_FAILURE, "offset %zu is outside the region of %zu bytes", request->offset, size);
	transfer->length = request->has_length ? request->length : size - request->offset;
	if (transfer->length > size - request->offset)
		errx(EXIT_FAILURE, "%zu bytes at offset %zu reach outside the region of %zu bytes", transfer->length,
		     request->offset, size);
}

static char *buffer_for(const struct transfer *transfer, size_t position)
{
	return transfer->buffers + position / CHUNK % 2 * CHUNK;
}

static size_t chunk_at(const struct transfer *transfer, size_t position)
{
	return MIN(transfer->length - position, CHUNK);
}

static void wait_for_chunk(const struct transfer *transfer)
{
	int seconds = transfer->request->timeout_seconds;
	int status = p2prma_flush(transfer->queue, seconds * 1000);

	if (status == -ETIMEDOUT) {
		progress_interrupt();
		errx(EXIT_FAILURE, "the owner has not answered for %d s (see --timeout)", seconds);
	}
	check(status);
}

static const char *name_or(const char *file, const char *stream)
{
	return is_standard_stream(file) ? stream : file;
}

[[noreturn]] static void fail_on_file(const char *verb, const char *name)
{
	int cause = errno;

	progress_interrupt();
	errx(EXIT_FAILURE, "can't %s %s: %s", verb, name, strerror(cause));
}

static size_t read_up_to(int fd, const char *name, char *bytes, size_t length)
{
	size_t done = 0;

	while (done < length) {
		ssize_t count = read_some(fd, bytes + done, length - done);

		if (count < 0)
			fail_on_file("read", name);
		if (count == 0)
			break;
		done += count;
	}
	return done;
}

static void post_get(const struct transfer *transfer, size_t position)
{
	check(p2prma_get(transfer->queue, transfer->remote, transfer->request->offset + position,
			 buffer_for(transfer, position), chunk_at(transfer, position)));
}

void run_get(const struct request *request)
{
	struct transfer transfer;
	size_t done = 0;

	open_transfer(&transfer, request);
	int fd = output_open(request->file);

	if (!request->quiet && !isatty(fd))
		progress_start(transfer.length);
	post_get(&transfer, 0); /* even an empty one, to learn that the handle works */
	do {
		size_t length = chunk_at(&transfer, done);

		wait_for_chunk(&transfer);
		if (done + length < transfer.length)
			post_get(&transfer, done + length);
		if (!write_all(fd, buffer_for(&transfer, done), length))
			fail_on_file("write", name_or(request->file, "standard output"));
		done += length;
		progress_update(done);
	} while (done < transfer.length);
	progress_finish(done);
	check(p2prma_context_close(transfer.context));
	output_commit(fd, request->file);
}

/* What is left of a regular file. A pipe's length can't be known, and gives 0. */
static size_t known_length(int fd)
{
	struct stat status;
	off_t position = lseek(fd, 0, SEEK_CUR);

	if (position < 0 || fstat(fd, &status) < 0 || !S_ISREG(status.st_mode) || status.st_size < position)
		return 0;
	return status.st_size - position;
}

static size_t put_stream(const struct transfer *transfer, int fd, const char *name)
{
	size_t done = 0, length;

	do {
		length = read_up_to(fd, name, buffer_for(transfer, done), chunk_at(transfer, done));
		wait_for_chunk(transfer);
		progress_update(done);
		check(p2prma_put(transfer->queue, transfer->remote, transfer->request->offset + done,
				 buffer_for(transfer, done), length));
		done += length;
	} while (length == CHUNK && done < transfer->length);
	wait_for_chunk(transfer);
	return done;
}

void run_put(const struct request *request)
{
	const char *name = name_or(request->file, "standard input");
	int fd = is_standard_stream(request->file) ? STDIN_FILENO : open(request->file, O_RDONLY | O_CLOEXEC);
	struct transfer transfer;
	char extra;

	if (fd < 0)
		fail_on_file("read", name);
	open_transfer(&transfer, request);

	size_t known = known_length(fd);

	if (known > transfer.length && !request->has_length)
		errx(EXIT_FAILURE, "%s has %zu bytes but the region has room for %zu; nothing was written", name, known,
		     transfer.length);
	if (known && known < transfer.length && request->has_length)
		errx(EXIT_FAILURE, "%s has only %zu of the %zu bytes; nothing was written", name, known,
		     transfer.length);
	/* An empty put finds a bad handle before any of a pipe's data is used up. */
	check(p2prma_put(transfer.queue, transfer.remote, request->offset, transfer.buffers, 0));
	wait_for_chunk(&transfer);

	if (!request->quiet && !isatty(fd))
		progress_start(request->has_length ? transfer.length : known);
	size_t done = put_stream(&transfer, fd, name);
	progress_finish(done);

	if (request->has_length && done < transfer.length)
		errx(EXIT_FAILURE, "%s ended after %zu of the %zu bytes; those were written", name, done,
		     transfer.length);
	if (!request->has_length && done == transfer.length && read_up_to(fd, name, &extra, 1))
		errx(EXIT_FAILURE, "%s has more than fits in the region; the first %zu bytes were written", name, done);
	check(p2prma_context_close(transfer.context));
}
