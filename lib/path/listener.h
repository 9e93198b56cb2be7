/* SPDX-License-Identifier: BSD-3-Clause */
/* A listening socket that lets in only those who know the context's secret, at a bounded cost for the rest. */
#pragma once

#include "path/path.h"

/*
 * Opens a path like `model` that is no more than a listener. Takes over `fd`, which is bound, even if it fails.
 * `admit` takes over each connection whose hello was right.
 */
int listener_open(struct path model, int fd, void (*admit)(struct path *path, int fd), struct path **opened);
void listener_close(struct path *path);

/* How long a caller may take over its hello. */
unsigned stranger_seconds(const struct options *options);

/* A non-blocking stream socket, or a fault. */
int socket_open(int family);

/* The origin's side. -EAGAIN while the socket is still connecting. */
int socket_send_hello(int fd, const struct identity *identity);

/* The fault for a send or receive that gave `result`, which is not above 0; or -EAGAIN. */
int socket_fault(ssize_t result);
