/* SPDX-License-Identifier: BSD-3-Clause */
/* The p2prma command. Whatever fails prints its cause and exits. */
#ifndef COMMAND_H
#define COMMAND_H

#include <p2prma.h>
#include <sys/types.h>

enum { EXIT_USAGE = 2 };

struct request {
	const char *handle;  /* its text, a file that holds it, or "-" */
	const char *file;    /* "-" for standard input or output */
	const char *options; /* for the context, or nullptr */
	size_t offset, length;
	bool has_length, writable, quiet;
	int timeout_seconds;
};

void run_info(const struct request *request);
void run_inspect(const struct request *request);
void run_expose(const struct request *request);
void run_get(const struct request *request);
void run_put(const struct request *request);

/* Exits with the library's sentence if the status is a failure. */
int check(int status);
bool is_standard_stream(const char *name);
p2prma_handle handle_from(const char *argument);

/* Call it first. */
void prepare_standard_streams(void);
/* These wait even if the descriptor is non-blocking. They leave a failure's cause in errno. */
[[nodiscard]] ssize_t read_some(int fd, void *bytes, size_t length);
[[nodiscard]] bool write_all(int fd, const char *bytes, size_t length);

/* Returns where to write. A regular file appears under its name only at output_commit(). */
int output_open(const char *name);
void output_commit(int fd, const char *name);

/* A bar on standard error, if that is a terminal. The total may be unknown: 0. */
void progress_start(size_t total);
void progress_update(size_t done);
void progress_finish(size_t done);
/* Ends the bar's line, so that a message can follow. */
void progress_interrupt(void);

#endif
