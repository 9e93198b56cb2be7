/* SPDX-License-Identifier: BSD-3-Clause */
#include "path/listener.h"

#include "base/deadline.h"
#include "base/descriptor.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>

static constexpr unsigned CALLERS_MAX = 128;
static constexpr unsigned HELLO_SECONDS_MAX = 10;
static constexpr unsigned ACCEPTS_PER_STEP = 32;
static constexpr uint32_t WATCHED = EPOLLIN | EPOLLONESHOT;

/* A connection that has not been admitted. */
struct caller {
	int fd;
	unsigned received;
	bool watched;
	struct deadline deadline;
	struct hello hello;
};

struct listener {
	struct path path;
	struct source *source; /* Of the sockets and of the callers. */
	int (*admit)(struct path *path, int fd, const struct hello *hello);
	pthread_mutex_t lock; /* For the sockets. */
	size_t socket_count;
	int *sockets __attribute__((counted_by(socket_count)));
	bool paused; /* It accepts nobody until a shortage has passed. */
	unsigned caller_count;
	struct caller callers[CALLERS_MAX]; /* Oldest first. */
};

static struct listener *listener_of(struct path *path)
{
	return container_of(path, struct listener, path);
}

unsigned hello_seconds(const struct options *options)
{
	return MIN(options->timeout, HELLO_SECONDS_MAX);
}

int socket_open(int family)
{
	int fd = descriptor_own(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
	return fd < 0 ? system_fault("make a socket") : fd;
}

int socket_fault(ssize_t result)
{
	if (!result)
		return fault(ECONNRESET, "the peer closed the connection");
	if (errno == EAGAIN || errno == EINTR)
		return -EAGAIN;
	char scratch[128];
	return fault(ECONNRESET, "%s", strerror_r(errno, scratch, sizeof(scratch)));
}

int socket_send_hello(int fd, const struct hello *hello)
{
	ssize_t sent = send(fd, hello, sizeof(*hello), MSG_NOSIGNAL);
	return sent == sizeof(*hello) ? 0 : socket_fault(MIN(sent, 0));
}

/* For the reason in last_cause(). Too many descriptors in flight are routine while a large job connects. */
static void pause_accepting(struct listener *listener, int status)
{
	struct path *path = &listener->path;
	bool news = status != -ETOOMANYREFS && !path->warned_of_shortage;
	host_log(path->host, news ? LOG_WARN : LOG_DEBUG, "%s: peers have to wait: %s", path_names[path->ops->id],
		 last_cause());
	path->warned_of_shortage |= news;
	listener->paused = true;
}

static void forget(struct listener *listener, struct caller *caller)
{
	memmove(caller, caller + 1, (size_t)(listener->callers + --listener->caller_count - caller) * sizeof(*caller));
}

static void drop(struct listener *listener, struct caller *caller)
{
	host_log(listener->path.host, LOG_DEBUG, "%s: dropped a caller that lacks this context's secret, or is leaving",
		 path_names[listener->path.ops->id]);
	loop_unwatch(&listener->path.host->loop, caller->fd);
	descriptor_close(caller->fd);
	forget(listener, caller);
}

/* 0 once its whole hello is here and is right, -EAGAIN, or a fault. */
static int read_hello(struct listener *listener, struct caller *caller)
{
	struct host *host = listener->path.host;
	while (caller->received < sizeof(caller->hello)) {
		ssize_t got = recv(caller->fd, (char *)&caller->hello + caller->received,
				   sizeof(caller->hello) - caller->received, 0);
		if (got > 0) {
			caller->received += (unsigned)got;
			continue;
		}
		if (socket_fault(got) != -EAGAIN || deadline_passed(&caller->deadline, false))
			return -ECONNRESET;
		/* If this fails, its socket is still read twice a second. */
		if (!caller->watched)
			caller->watched = !loop_watch(&host->loop, caller->fd, EPOLLIN | EPOLLET, listener->source);
		return -EAGAIN;
	}
	if (caller->watched)
		loop_unwatch(&host->loop, caller->fd);
	caller->watched = false;
	return hello_matches(&caller->hello, &host->identity) && host->greet(host, &caller->hello) ? 0 : -EACCES;
}

/* Returns whether the caller is still there. */
static bool try_admitting(struct listener *listener, struct caller *caller)
{
	int status = read_hello(listener, caller);
	if (status == -EAGAIN || (!status && listener->paused))
		return true;
	if (status)
		drop(listener, caller);
	else if ((status = listener->admit(&listener->path, caller->fd, &caller->hello)))
		pause_accepting(listener, status);
	else
		forget(listener, caller);
	return is_shortage(status);
}

/* From any of the sockets. -EAGAIN if nobody calls. */
static int accept_one(struct listener *listener)
{
	int fd = -EAGAIN;
	pthread_mutex_lock(&listener->lock);
	for (size_t i = 0; fd == -EAGAIN && i < listener->socket_count; i++) {
		/* accept4 would want a descriptor before it looked. */
		struct pollfd socket = {.fd = listener->sockets[i], .events = POLLIN};
		if (poll(&socket, 1, 0) &&
		    (fd = descriptor_own(accept4(socket.fd, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC))) < 0)
			fd = system_fault("accept a peer");
	}
	pthread_mutex_unlock(&listener->lock);
	return fd;
}

static bool listener_step(void *object, bool)
{
	struct listener *listener = object;
	struct host *host = listener->path.host;
	listener->paused = false;
	for (unsigned i = 0; i < listener->caller_count;)
		i += try_admitting(listener, &listener->callers[i]);
	for (unsigned i = 0; i < ACCEPTS_PER_STEP && !listener->paused; i++) {
		int fd = accept_one(listener);
		if (fd < 0 && !is_shortage(fd))
			break;
		if (listener->caller_count >= (fd < 0 ? 1 : CALLERS_MAX))
			drop(listener, listener->callers);
		else if (fd < 0)
			pause_accepting(listener, fd);
		if (fd < 0)
			continue;
		struct caller *caller = &listener->callers[listener->caller_count++];
		*caller = (struct caller){.fd = fd, .deadline = deadline_after(hello_seconds(&host->options) * SECOND)};
		try_admitting(listener, caller);
	}
	/* Whoever a shortage leaves in the backlog would wake this thread without end. */
	pthread_mutex_lock(&listener->lock);
	for (size_t i = 0; i < listener->socket_count && !listener->paused; i++)
		loop_rewatch(&host->loop, listener->sockets[i], WATCHED, listener->source);
	pthread_mutex_unlock(&listener->lock);
	return false;
}

static void listener_maintain(void *object, uint64_t)
{
	struct listener *listener = object;
	if (listener->paused || listener->caller_count)
		listener_step(listener, true);
}

struct path *listener_open(struct host *host, const struct path_ops *ops,
			   int (*admit)(struct path *path, int fd, const struct hello *hello))
{
	static const struct source_handlers handlers = {.step = listener_step, .maintain = listener_maintain};
	struct listener *listener = calloc(1, sizeof(*listener));
	if (!listener)
		return nullptr;
	listener->path = (struct path){.ops = ops, .host = host};
	listener->admit = admit;
	pthread_mutex_init(&listener->lock, nullptr);
	if ((listener->source = loop_add(&host->loop, &handlers, listener)))
		return &listener->path;
	free(listener);
	return nullptr;
}

int listener_add(struct path *path, int fd, const struct sockaddr *name, socklen_t size)
{
	struct listener *listener = listener_of(path);
	pthread_mutex_lock(&listener->lock);
	int *grown = reallocarray(listener->sockets, listener->socket_count + 1, sizeof(*grown));
	listener->sockets = grown ?: listener->sockets;
	int status = !grown || bind(fd, name, size) || listen(fd, SOMAXCONN)
			     ? system_fault("listen")
			     : loop_watch(&path->host->loop, fd, WATCHED, listener->source);
	if (grown && !status)
		grown[listener->socket_count++] = fd;
	else
		descriptor_close(fd);
	pthread_mutex_unlock(&listener->lock);
	return status;
}

void listener_remove(struct path *path, bool (*is_unwanted)(int fd, void *argument), void *argument)
{
	struct listener *listener = listener_of(path);
	pthread_mutex_lock(&listener->lock);
	for (size_t i = listener->socket_count; i--;) {
		int fd = listener->sockets[i];
		if (is_unwanted && !is_unwanted(fd, argument))
			continue;
		loop_unwatch(&path->host->loop, fd);
		descriptor_close(fd);
		listener->sockets[i] = listener->sockets[listener->socket_count - 1];
		listener->socket_count--;
	}
	pthread_mutex_unlock(&listener->lock);
}

void listener_close(struct path *path)
{
	struct listener *listener = listener_of(path);
	while (listener->caller_count)
		drop(listener, listener->callers);
	listener_remove(path, nullptr, nullptr);
	loop_remove(&path->host->loop, listener->source);
	free(listener->sockets);
	free(listener);
}
