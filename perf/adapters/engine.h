/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * What a task runtime needs from a library: short messages, and buffers that go from the origin to the owner. Buffers
 * are numbered from 0, and at most a window of them is under way. Every failure ends the process with a message.
 */
#pragma once

#include "workloads/buffers.h"

constexpr size_t MESSAGE_MAX = 256;
/* Within it, neither side can fill the other's inbox while it is not reading its own. */
constexpr size_t ENGINE_WINDOW_MAX = 256;

/* The start of every message. The last three kinds are the engine's own. It may arrive at any alignment. */
struct [[gnu::packed]] message {
	enum : uint64_t { MESSAGE_PLAIN, MESSAGE_CREDIT, MESSAGE_DELIVERED, MESSAGE_OFFERED, MESSAGE_TAKEN } kind;
	uint64_t number;
};

struct runtime {
	size_t size, window;
	/* Where a buffer lies in the owner's sink. */
	size_t (*sink_offset)(uint64_t number);
	/* These two are called from within the engine, and may not call it. */
	void (*hear)(const struct message *message, size_t length);
	/* At the origin the buffer may be reused. At the owner it has arrived. */
	void (*finish)(uint64_t number);
};

void engine_open(const struct runtime *user);
void engine_close();
void engine_send(const struct message *message, size_t length);
/* Into memory that the owner has had ready, and names with engine_expect(). */
void engine_deliver(uint64_t number, unsigned char *source);
void engine_expect(uint64_t number);
/* Tells the owner of a buffer, which its engine then fetches. */
void engine_offer(uint64_t number, unsigned char *source);
/* Never waits. Returns whether anything happened. */
bool engine_poll();
