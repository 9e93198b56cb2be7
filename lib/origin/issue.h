/* SPDX-License-Identifier: BSD-3-Clause */
/* Works through a link's backlog: routes each transfer, and emits it piece by piece. Any step may have to wait. */
#pragma once

#include "origin/link.h"

/* Appends a transfer, for which there is a pending entry to spare. Returns 0, or a fault with nothing changed. */
[[nodiscard("it may be out of memory")]] int link_enqueue(struct link *link, const struct operation *operation,
							  const struct list *list);
/* Takes the first out of the backlog. */
void link_dequeue(struct link *link);

/* Copies about `budget` bytes at most, and returns how far it got: 0 for nowhere. */
size_t link_issue(struct link *link, size_t budget);

/* Asks for the end of all that has been posted to be made known. With `fence`, only the owner may go on before that. */
void link_await_end(struct link *link, bool fence);

/* Sends what has been emitted, and asks for what is awaited. */
void link_send(struct link *link);
