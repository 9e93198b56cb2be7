/* SPDX-License-Identifier: BSD-3-Clause */
/* p2prma-perf. Whatever fails prints its cause and exits. */
#pragma once

#include "workloads/session.h"

constexpr int LIST_MAX = 256;

struct list {
	size_t count;
	size_t items[LIST_MAX];
};

enum format { FORMAT_TABLE, FORMAT_CSV, FORMAT_JSON, FORMATS };

struct settings {
	bool serve;
	const char *connect;
	struct list tests, memories, threads, regions;
	struct list sizes; /* empty: each test's own */
	struct list cpus;  /* empty, or by enum side */
	size_t misalign[2], kinds[2];
	size_t window, span, row;
	bool owner_sleeps, beside_worker;
	struct effort effort;
	enum format format;
};

void parse_command_line(int argc, char **argv, struct settings *settings);

/* The server's side: opens a mailbox and gives its handle; then waits for a client. */
void mailbox_open(p2prma_handle *handle);
void mailbox_accept();
/* The client's side. Returns the name of the path. */
const char *mailbox_connect(const p2prma_handle *server);

struct row {
	enum memory memory;
	struct job job;
	struct result result;
	const char *route; /* how most of the operations went; nullptr if there were none */
};

void report_start(const struct settings *chosen, const char *path_taken);
/* Says what is about to run, if standard error is a terminal. */
void report_progress(const struct row *next, size_t done, size_t total);
void report_row(const struct row *row);
void report_finish();
