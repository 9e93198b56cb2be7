/* SPDX-License-Identifier: BSD-3-Clause */
/* Records how operations fail. The reason is in last_cause(). */
#pragma once

#include "origin/link.h"

/* Gives a failure its status and its message, unless it has one. */
void failure_set(const struct link *link, struct pending *failure, int status);

/* `pending` is nullptr for an operation that has no entry. */
void operation_fail(struct link *link, struct pending *pending, int status);

/* Fails a transfer that is not all issued, and drops its signal and notice. */
void transfer_abandon(struct link *link, struct transfer *transfer, int status);

/* The user knows of all failures so far. The owner goes on cancelling signals until it hears of that. */
void link_note_reported(struct link *link);

/* For the channel's `move_failed`. */
bool link_move_failed(struct channel *channel, uint64_t move, enum refusal refusal);
