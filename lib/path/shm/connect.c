/* SPDX-License-Identifier: BSD-3-Clause */
/* First contact is an abstract Unix socket, which proves locality and passes memfds. No file is ever made. */
#include "base/descriptor.h"
#include "memory/store.h"
#include "path/listener.h"
#include "path/shm/shm.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>
#include <uuid.h>

#define NAME_PREFIX "p2prma-"
#define OVERFLOW_UID 65534 /* How a user from outside this user namespace looks. */

/* Comes with the rings' memfd and, for the owner's own user, the store's. */
struct welcome {
	uint32_t magic;
	uint32_t hazard;
	uint64_t pid_namespace;
};

union passed_fds {
	struct cmsghdr header;
	char room[CMSG_SPACE(2 * sizeof(int))];
};

static socklen_t socket_name(const struct identity *identity, struct sockaddr_un *name)
{
	*name = (struct sockaddr_un){.sun_family = AF_UNIX};
	uuid_unparse_lower(identity->uuid, stpcpy(name->sun_path + 1, NAME_PREFIX));
	return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name->sun_path + 1));
}

static bool peer_is_my_user(int fd)
{
	struct ucred peer;
	socklen_t size = sizeof(peer);
	return !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) && peer.uid == geteuid() &&
	       peer.uid != OVERFLOW_UID;
}

/* 0 if unknown. */
static uint64_t pid_namespace(void)
{
	struct stat status;
	return stat("/proc/thread-self/ns/pid", &status) ? 0 : status.st_ino;
}

static void shm_disconnect(struct channel *channel)
{
	struct shm_channel *shm = shm_of(channel);
	loop_unwatch(&channel->host->loop, shm->fd);
	descriptor_close(shm->fd);
	descriptor_close(channel->grant.store_fd);
	if (shm->rings)
		munmap(shm->rings, sizeof(*shm->rings));
	free(shm);
}

/* Takes over `fd`, even if it fails. */
static struct shm_channel *channel_open(struct host *host, int fd)
{
	struct shm_channel *shm = calloc(1, sizeof(*shm));
	if (!shm) {
		descriptor_close(fd);
		return NULL;
	}
	shm->fd = fd;
	shm->channel = (struct channel){.ops = &shm_ops, .host = host, .chunk = SHM_CHUNK, .grant.store_fd = -1};
	return shm;
}

static int watch(struct shm_channel *shm)
{
	return loop_watch(&shm->channel.host->loop, shm->fd, EPOLLIN | EPOLLET, shm->channel.source);
}

static int map_rings(struct shm_channel *shm, int fd, bool owner)
{
	struct stat status;
	int seals = fcntl(fd, F_GET_SEALS);
	if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(fd, &status) || status.st_size != sizeof(*shm->rings))
		return protocol_fault("rings that could fault this process");
	struct shm_rings *rings = memfd_map(fd, 0, sizeof(*rings));
	if (!rings)
		return system_fault("map a connection's rings");
	shm_stream_open(shm, rings, owner);
	return 0;
}

static int send_welcome(struct shm_channel *shm, int rings_fd)
{
	const struct grant *grant = &shm->channel.grant;
	struct welcome welcome = {.magic = WELCOME_MAGIC, .hazard = grant->hazard, .pid_namespace = pid_namespace()};
	int fds[] = {rings_fd, shm->channel.host->store_fd};
	size_t fds_size = (1U + grant->given) * sizeof(int);
	union passed_fds control = {.room = {0}};
	control.header =
		(struct cmsghdr){.cmsg_len = CMSG_LEN(fds_size), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
	memcpy(CMSG_DATA(&control.header), fds, fds_size);
	struct msghdr message = {
		.msg_iov = &(struct iovec){&welcome, sizeof(welcome)},
		.msg_iovlen = 1,
		.msg_control = &control,
		.msg_controllen = CMSG_SPACE(fds_size),
	};
	return sendmsg(shm->fd, &message, MSG_NOSIGNAL) < 0 ? system_fault("pass shared memory to a peer") : 0;
}

static void shm_admit(struct path *path, int fd)
{
	struct host *host = path->host;
	struct shm_channel *shm = channel_open(host, fd);
	if (!shm)
		return;
	shm->channel.grant.given = host->store_fd >= 0 && peer_is_my_user(fd);
	int rings_fd = memfd_open("p2prma-rings", sizeof(*shm->rings));
	int status = rings_fd < 0 ? rings_fd : map_rings(shm, rings_fd, true) ?: host->adopt(host, &shm->channel);
	if (status)
		shm_disconnect(&shm->channel);
	else if ((status = watch(shm) ?: send_welcome(shm, rings_fd)))
		host->disown(&shm->channel);
	if (status) /* NOLINT(clang-analyzer-unix.Malloc): the session has the channel, or has freed it. */
		path_report_refusal(path, status);
	descriptor_close(rings_fd);
}

static int shm_connect(struct path *path, const struct contact *contact, unsigned way, struct source *source,
		       struct counters *counters, struct channel **channel)
{
	if (way)
		return -ENOENT;
	int fd = socket_open(AF_UNIX);
	if (fd < 0)
		return fd;
	struct shm_channel *shm = channel_open(path->host, fd);
	if (!shm)
		return fault(ENOMEM, "out of memory");
	shm->channel.source = source;
	shm->channel.counters = counters;
	shm->channel.reached = true;
	shm->uncalled = &contact->identity;
	*channel = &shm->channel;
	return 0;
}

/* A full backlog gives -EAGAIN. No event tells of room, but the loop's tending has a link that dials try again. */
static int call_owner(struct shm_channel *shm)
{
	const struct identity *owner = shm->uncalled;
	struct sockaddr_un name;
	socklen_t size = socket_name(owner, &name);
	if (connect(shm->fd, (struct sockaddr *)&name, size))
		return errno == ECONNREFUSED ? fault(ECONNREFUSED, "it is not on this host") : socket_fault(-1);
	shm->uncalled = NULL;
	return socket_send_hello(shm->fd, owner) ?: watch(shm);
}

static int shm_establish(struct channel *channel)
{
	struct shm_channel *shm = shm_of(channel);
	int status = shm->uncalled ? call_owner(shm) : 0;
	if (status)
		return status;
	struct welcome welcome;
	union passed_fds control;
	struct msghdr message = {
		.msg_iov = &(struct iovec){&welcome, sizeof(welcome)},
		.msg_iovlen = 1,
		.msg_control = &control,
		.msg_controllen = sizeof(control),
	};
	ssize_t got = recvmsg(shm->fd, &message, MSG_CMSG_CLOEXEC);
	if (got <= 0)
		return socket_fault(got);
	int fds[] = {-1, -1};
	const struct cmsghdr *header = CMSG_FIRSTHDR(&message);
	if (header && header->cmsg_type == SCM_RIGHTS)
		memcpy(fds, CMSG_DATA(header), MIN(header->cmsg_len - CMSG_LEN(0), sizeof(fds)));
	channel->grant.store_fd = descriptor_own(fds[1]);
	descriptor_own(fds[0]);
	if (message.msg_flags & MSG_CTRUNC) {
		errno = EMFILE;
		status = system_fault("receive the owner's shared memory");
	} else if (got != sizeof(welcome) || welcome.magic != WELCOME_MAGIC) {
		status = protocol_fault("no welcome");
	} else {
		status = map_rings(shm, fds[0], false);
		channel->grant.given = fds[1] >= 0 && peer_is_my_user(shm->fd);
		channel->grant.hazard = welcome.hazard;
		channel->grant.same_pids = welcome.pid_namespace && welcome.pid_namespace == pid_namespace();
	}
	descriptor_close(fds[0]);
	store_relaxed(&channel->source->signalled, true); /* The same edge may have brought the owner's end. */
	return status;
}

static int shm_open_path(struct host *host, struct path **path)
{
	struct sockaddr_un name;
	socklen_t size = socket_name(&host->contact.identity, &name);
	int fd = socket_open(AF_UNIX);
	if (fd < 0)
		return fd;
	if (!bind(fd, (struct sockaddr *)&name, size))
		return listener_open((struct path){.ops = &shm_ops, .host = host}, fd, shm_admit, path);
	int status = system_fault("bind a Unix socket");
	descriptor_close(fd);
	return status;
}

static void shm_describe(struct path *path, struct text *text)
{
	text_add(text, "%s",
		 path->host->store_fd >= 0 ? "rings, and direct access for this user"
					   : "rings only, as the kernel denies membarrier or robust futexes");
}

const struct path_ops shm_ops = {
	.id = PATH_SHM,
	.open = shm_open_path,
	.close = listener_close,
	.describe = shm_describe,
	.connect = shm_connect,
	.establish = shm_establish,
	.disconnect = shm_disconnect,
	.reserve = shm_reserve,
	.send = shm_send,
	.receive = shm_receive,
	.arm = shm_arm,
	.tend = shm_tend,
};
