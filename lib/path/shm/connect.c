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

static constexpr uid_t OVERFLOW_UID = 65534; /* How a user from outside this user namespace looks. */

/*
 * The owner answers with WELCOME_MAGIC, the rings' memfd and, for its own user, the store's. That may take several
 * tries, as a user's descriptors in flight count against RLIMIT_NOFILE. So only then does it open a session, and add
 * this.
 */
struct welcome {
	uint64_t hazard;
	uint64_t pid_namespace;
};

union passed_fds {
	struct cmsghdr header;
	char room[CMSG_SPACE(2 * sizeof(int))];
};

static socklen_t socket_name(const struct identity *identity, struct sockaddr_un *name)
{
	*name = (struct sockaddr_un){.sun_family = AF_UNIX};
	return (socklen_t)(uuid_format(identity, stpcpy(name->sun_path + 1, "p2prma-")) - (char *)name);
}

static bool peer_is_my_user(int fd)
{
	struct ucred peer;
	socklen_t size = sizeof(peer);
	return !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) && peer.uid == geteuid() &&
	       peer.uid != OVERFLOW_UID;
}

/* 0 if unknown. */
static uint64_t pid_namespace()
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

static struct shm_channel *channel_open(struct host *host, int fd)
{
	struct shm_channel *shm = calloc(1, sizeof(*shm));
	if (!shm)
		return nullptr;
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
		return fault(ENOMEM,
			     "cannot map a connection's rings; check ulimit -v, ulimit -l and vm.max_map_count");
	shm_stream_open(shm, rings, owner);
	return 0;
}

static int send_memory(struct shm_channel *shm)
{
	int fds[] = {memfd_open("p2prma-rings", sizeof(*shm->rings)), shm->channel.host->store_fd};
	if (fds[0] < 0)
		return fds[0];
	shm->channel.grant.given = fds[1] >= 0 && peer_is_my_user(shm->fd);
	size_t fds_size = (1U + shm->channel.grant.given) * sizeof(int);
	union passed_fds control = {.room = {}};
	control.header =
		(struct cmsghdr){.cmsg_len = CMSG_LEN(fds_size), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
	memcpy(CMSG_DATA(&control.header), fds, fds_size);
	struct msghdr message = {
		.msg_iov = &(struct iovec){&(uint32_t){WELCOME_MAGIC}, sizeof(uint32_t)},
		.msg_iovlen = 1,
		.msg_control = &control,
		.msg_controllen = CMSG_SPACE(fds_size),
	};
	int status = map_rings(shm, fds[0], true);
	if (!status && sendmsg(shm->fd, &message, MSG_NOSIGNAL) < 0)
		status = system_fault("pass shared memory to a peer");
	descriptor_close(fds[0]);
	return status;
}

static int shm_accept(struct channel *channel)
{
	struct shm_channel *shm = shm_of(channel);
	const struct grant *grant = &shm->channel.grant;
	struct welcome welcome = {grant->given ? grant->hazard : UINT64_MAX, pid_namespace()};
	return watch(shm)
		       ?: send(shm->fd, &welcome, sizeof(welcome), MSG_NOSIGNAL) < 0 ? system_fault("welcome a peer")
										     : 0;
}

static int shm_admit(struct path *path, int fd, const struct hello *hello)
{
	struct host *host = path->host;
	struct shm_channel *shm = channel_open(host, fd);
	if (!shm)
		return fault(ENOMEM, "out of memory");
	shm->channel.hello = *hello;
	int status = send_memory(shm);
	if (is_shortage(status)) {
		shm->fd = -1;
		shm_disconnect(&shm->channel);
		return status;
	}
	if (status)
		shm_disconnect(&shm->channel);
	if (status || (status = host->adopt(host, &shm->channel)))
		path_report_refusal(path, status);
	return 0;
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
	if (!shm) {
		descriptor_close(fd);
		return fault(ENOMEM, "out of memory");
	}
	shm->channel.source = source;
	shm->channel.counters = counters;
	shm->channel.reached = true;
	shm->uncalled = &contact->identity;
	shm->awaits_welcome = true;
	*channel = &shm->channel;
	return 0;
}

/* A full backlog gives -EAGAIN. No event tells of room, but a link that dials tries again twice a second. */
static int call_owner(struct shm_channel *shm)
{
	struct sockaddr_un name;
	socklen_t size = socket_name(shm->uncalled, &name);
	if (connect(shm->fd, (struct sockaddr *)&name, size))
		return errno == ECONNREFUSED ? fault(ECONNREFUSED, "it is not on this host") : system_fault("connect");
	shm->uncalled = nullptr;
	return socket_send_hello(shm->fd, &shm->channel.hello) ?: watch(shm);
}

static int receive_memory(struct shm_channel *shm)
{
	uint32_t magic;
	union passed_fds control;
	struct msghdr message = {
		.msg_iov = &(struct iovec){&magic, sizeof(magic)},
		.msg_iovlen = 1,
		.msg_control = &control,
		.msg_controllen = sizeof(control),
	};
	ssize_t got = above_stdio(recvmsg(shm->fd, &message, MSG_CMSG_CLOEXEC));
	if (got <= 0)
		return socket_fault(got);
	int fds[] = {-1, -1}, status;
	const struct cmsghdr *header = CMSG_FIRSTHDR(&message);
	if (header && header->cmsg_type == SCM_RIGHTS)
		memcpy(fds, CMSG_DATA(header), MIN(header->cmsg_len - CMSG_LEN(0), sizeof(fds)));
	int rings_fd = descriptor_note(fds[0]);
	shm->channel.grant.store_fd = descriptor_note(fds[1]);
	if (message.msg_flags & MSG_CTRUNC) {
		errno = EMFILE;
		status = system_fault("receive the owner's shared memory");
	} else if (got != sizeof(magic) || magic != WELCOME_MAGIC) {
		status = protocol_fault("no welcome");
	} else {
		status = map_rings(shm, rings_fd, false);
	}
	descriptor_close(rings_fd);
	return status;
}

static int shm_establish(struct channel *channel)
{
	struct shm_channel *shm = shm_of(channel);
	int status = (shm->uncalled ? call_owner(shm) : 0) ?: shm->rings ? 0 : receive_memory(shm);
	if (status)
		return status;
	struct welcome welcome;
	ssize_t got = recv(shm->fd, &welcome, sizeof(welcome), 0);
	if (got != sizeof(welcome))
		return got > 0 ? protocol_fault("half a welcome") : socket_fault(got);
	channel->grant.given = channel->grant.store_fd >= 0 && welcome.hazard <= UINT32_MAX && peer_is_my_user(shm->fd);
	channel->grant.hazard = (uint32_t)welcome.hazard;
	channel->grant.same_pids = welcome.pid_namespace && welcome.pid_namespace == pid_namespace();
	shm->awaits_welcome = false;
	store_relaxed(&channel->source->signalled, true); /* The same edge may have brought the owner's end. */
	return 0;
}

static int shm_open_path(struct host *host, struct path **opened)
{
	struct path *path = listener_open(host, &shm_ops, shm_admit);
	if (!path)
		return fault(ENOMEM, "out of memory");
	struct sockaddr_un name;
	socklen_t size = socket_name(&host->identity, &name);
	int fd = socket_open(AF_UNIX), status = fd < 0 ? fd : listener_add(path, fd, (struct sockaddr *)&name, size);
	if (status)
		listener_close(path);
	else
		*opened = path;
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
	.accept = shm_accept,
	.disconnect = shm_disconnect,
	.reserve = shm_reserve,
	.send = shm_send,
	.publish = shm_publish,
	.receive = shm_receive,
	.note_idle = shm_note_idle,
	.arm = shm_arm,
	.maintain = shm_maintain,
};
