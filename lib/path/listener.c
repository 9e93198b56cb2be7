/* SPDX-License-Identifier: BSD-3-Clause */
#include "path/listener.h"

#include "base/descriptor.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>

#define STRANGERS_MAX 128
#define STRANGER_SECONDS_MAX 10
#define ACCEPTS_PER_STEP 32
#define WATCHED (EPOLLIN | EPOLLONESHOT)

struct listener {
	struct path path;
	struct source source;
	int fd;
	void (*admit)(struct path *path, int fd);
	TAILQ_HEAD(, stranger) strangers; /* Oldest first. */
	unsigned stranger_count;
	bool starved;
};

/* A connection whose hello is not all here. */
struct stranger {
	struct source source;
	TAILQ_ENTRY(stranger) in_listener;
	struct listener *listener;
	int fd;
	uint64_t deadline;
	size_t received;
	struct hello hello;
};

unsigned stranger_seconds(const struct options *options)
{
	return MIN(options->timeout, STRANGER_SECONDS_MAX);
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

int socket_send_hello(int fd, const struct identity *identity)
{
	struct hello hello = {.magic = HELLO_MAGIC, .identity = *identity};
	ssize_t sent = send(fd, &hello, sizeof(hello), MSG_NOSIGNAL);
	return sent == sizeof(hello) ? 0 : socket_fault(MIN(sent, 0));
}

static void stranger_end(struct stranger *stranger, bool admitted)
{
	struct listener *listener = stranger->listener;
	struct host *host = listener->path.host;
	int fd = stranger->fd;
	loop_unwatch(&host->loop, fd);
	loop_remove(&host->loop, &stranger->source);
	TAILQ_REMOVE(&listener->strangers, stranger, in_listener);
	listener->stranger_count--;
	free(stranger);
	if (admitted) {
		listener->admit(&listener->path, fd);
		return;
	}
	host_log(host, LOG_DEBUG, "%s: dropped a caller without this context's secret",
		 path_names[listener->path.ops->id]);
	descriptor_close(fd);
}

static bool stranger_step(struct source *source, bool thorough)
{
	(void)thorough;
	struct stranger *stranger = container_of(source, struct stranger, source);
	struct host *host = stranger->listener->path.host;
	ssize_t got = recv(stranger->fd, (char *)&stranger->hello + stranger->received,
			   sizeof(stranger->hello) - stranger->received, 0);
	stranger->received += (size_t)MAX(got, 0);
	if (stranger->received == sizeof(stranger->hello))
		stranger_end(stranger, hello_matches(&stranger->hello, &host->contact.identity));
	else if (got > 0 || socket_fault(got) == -EAGAIN)
		loop_rewatch(&host->loop, stranger->fd, WATCHED, source);
	else
		stranger_end(stranger, false);
	return false;
}

static void stranger_tend(struct source *source, uint64_t now)
{
	struct stranger *stranger = container_of(source, struct stranger, source);
	if (now >= stranger->deadline)
		stranger_end(stranger, false);
}

static void drop_oldest(struct listener *listener)
{
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it can't see that TAILQ_REMOVE changes the head. */
	stranger_end(TAILQ_FIRST(&listener->strangers), false);
}

static void stranger_begin(struct listener *listener, int fd)
{
	static const struct source_handlers handlers = {.step = stranger_step, .tend = stranger_tend};
	struct loop *loop = &listener->path.host->loop;
	if (listener->stranger_count == STRANGERS_MAX)
		drop_oldest(listener);
	struct stranger *stranger = calloc(1, sizeof(*stranger));
	if (!stranger || loop_watch(loop, fd, EPOLLONESHOT, &stranger->source)) {
		descriptor_close(fd);
		free(stranger);
		return;
	}
	stranger->listener = listener;
	stranger->fd = fd;
	stranger->deadline = clock_now() + stranger_seconds(&listener->path.host->options) * SECOND;
	TAILQ_INSERT_TAIL(&listener->strangers, stranger, in_listener);
	listener->stranger_count++;
	loop_add(loop, &stranger->source, &handlers);
	stranger_step(&stranger->source, true);
}

static bool listener_step(struct source *source, bool thorough)
{
	(void)thorough;
	struct listener *listener = container_of(source, struct listener, source);
	struct host *host = listener->path.host;
	listener->starved = false;
	for (int i = 0; i < ACCEPTS_PER_STEP; i++) {
		int fd = descriptor_own(accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
		if (fd >= 0) {
			stranger_begin(listener, fd);
			continue;
		}
		/* accept4 wants a descriptor before it looks whether anybody calls. */
		if (!is_shortage(-errno) || poll(&(struct pollfd){.fd = listener->fd, .events = POLLIN}, 1, 0) == 0)
			break;
		system_fault("accept a peer");
		host_log(host, listener->path.warned_of_shortage ? LOG_DEBUG : LOG_WARN, "%s", last_cause());
		listener->path.warned_of_shortage = true;
		listener->starved = !listener->stranger_count;
		if (listener->starved)
			return false; /* The caller stays in the backlog, and would wake this thread without end. */
		drop_oldest(listener);
	}
	loop_rewatch(&host->loop, listener->fd, WATCHED, source);
	return false;
}

static void listener_tend(struct source *source, uint64_t now)
{
	(void)now;
	if (container_of(source, struct listener, source)->starved)
		listener_step(source, true);
}

int listener_open(struct path model, int fd, void (*admit)(struct path *path, int fd), struct path **opened)
{
	static const struct source_handlers handlers = {.step = listener_step, .tend = listener_tend};
	struct loop *loop = &model.host->loop;
	struct listener *listener = malloc(sizeof(*listener));
	if (!listener) {
		descriptor_close(fd);
		return fault(ENOMEM, "out of memory");
	}
	*listener = (struct listener){.path = model, .fd = fd, .admit = admit};
	TAILQ_INIT(&listener->strangers);
	int status = listen(fd, SOMAXCONN) ? system_fault("listen") : loop_watch(loop, fd, WATCHED, &listener->source);
	if (status) {
		descriptor_close(fd);
		free(listener);
		return status;
	}
	loop_add(loop, &listener->source, &handlers);
	*opened = &listener->path;
	return 0;
}

void listener_close(struct path *path)
{
	struct listener *listener = container_of(path, struct listener, path);
	for (struct stranger *stranger = TAILQ_FIRST(&listener->strangers), *next; stranger; stranger = next) {
		next = TAILQ_NEXT(stranger, in_listener);
		stranger_end(stranger, false);
	}
	loop_unwatch(&path->host->loop, listener->fd);
	loop_remove(&path->host->loop, &listener->source);
	descriptor_close(listener->fd);
	free(listener);
}
