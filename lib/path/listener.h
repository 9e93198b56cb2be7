/* SPDX-License-Identifier: BSD-3-Clause */
/* Listening sockets that let in only those who know the context's secret, at a bounded cost for the rest. */
#pragma once

#include "path/path.h"

/*
 * Opens a path that is no more than a listener, or gives null if out of memory. `admit` gets each connection whose
 * hello was right. It takes the descriptor over and gives 0, or gives a shortage and is called again later.
 */
struct path *listener_open(struct host *host, const struct path_ops *ops,
			   int (*admit)(struct path *path, int fd, const struct hello *hello));
void listener_close(struct path *path);

/* Any thread may call these. Adding binds the socket and takes it over, even if it fails. With no `is_unwanted`, all
 * are removed. */
[[nodiscard]] int listener_add(struct path *path, int fd, const struct sockaddr *name, socklen_t size);
void listener_remove(struct path *path, bool (*is_unwanted)(int fd, void *argument), void *argument);

/* How long a caller may take over its hello. */
unsigned hello_seconds(const struct options *options);

/* A non-blocking stream socket, or a fault. */
int socket_open(int family);

/* The origin's side. -EAGAIN while the socket is still connecting. */
int socket_send_hello(int fd, const struct hello *hello);

/* The fault for a send or receive that gave `result`, which is not above 0; or -EAGAIN. */
int socket_fault(ssize_t result);
