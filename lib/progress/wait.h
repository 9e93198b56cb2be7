/* SPDX-License-Identifier: BSD-3-Clause */
/* Callers that poll or wait: they do the loop's work themselves, and share their core while they have none. */
#pragma once

#include "progress/event.h"
#include "progress/loop.h"

enum readiness { NOT_READY, ADVANCING, READY };

/*
 * Polls, and then sleeps on `event`, until `check` says READY. With a timeout of 0 it polls once. Returns false if the
 * time ran out.
 */
bool loop_wait(struct loop *loop, struct event_count *event, enum readiness (*check)(void *), void *argument,
	       int timeout_ms, bool check_steps_links);

/* One poll, with nothing to wait for. */
void loop_progress(struct loop *loop);

/* How often this thread has polled. */
extern thread_local unsigned thread_polls;

/*
 * Names memory that this thread is likely to copy once a peer has answered. Its idle polls then prefetch the start of
 * it, in the place of whatever was named before. It need not stay mapped.
 */
void prefetch_when_idle(const void *bytes, size_t length);

/* Lets other threads have the core, and returns how long they kept it: 0 if none wanted it. */
uint64_t cpu_yield(uint64_t now);
