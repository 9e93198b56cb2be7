/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * Tells polls which sockets have input. Asking a socket itself is quickest, but takes a system call for each. So where
 * a poll visits many, they join an epoll set that no thread sleeps on, and one call a poll answers for all.
 */
#pragma once

#include "progress/loop.h"

/* Threads update it without a lock. A lost update only changes how a socket is asked, or puts that off for a poll. */
struct readiness_set {
	int fd;
	_Atomic uint64_t visits; /* To another socket than the last. */
	_Atomic uint64_t asked_at;
	const void *_Atomic last_visited;
};

/* A socket's part, under its source's lock. */
struct readiness_entry {
	uint64_t visited_at;
	bool was_empty; /* The caller sets this after each receive. */
	bool joined;
};

int readiness_open(struct readiness_set *set);
void readiness_close(struct readiness_set *set);

/* False: a receive would find nothing. */
bool readiness_visit(struct readiness_set *set, struct readiness_entry *entry, int fd, struct source *source);
/* Before the socket closes, for the reason given at loop_unwatch. */
void readiness_leave(struct readiness_set *set, const struct readiness_entry *entry, int fd);
