/* SPDX-License-Identifier: BSD-3-Clause */
/* p2prma_remote_map: a view of an allocated region that outlasts the region and its owner. */
#include "context.h"
#include "origin/direct.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

static bool has_store(struct peer *peer)
{
	pthread_mutex_lock(&peer->origin->lock);
	bool has = peer->header;
	pthread_mutex_unlock(&peer->origin->lock);
	return has;
}

/* The store comes with the first connection, and stays for as long as the remote does. */
static int fetch_store(p2prma_remote *remote, int timeout_ms)
{
	struct host *host = remote->peer->origin->host;
	if (has_store(remote->peer))
		return 0;
	int status = 0;
	if (host->paths[PATH_SHM] && remote->peer->contact.paths >> PATH_SHM & 1) {
		p2prma_queue *queue = NULL;
		status = p2prma_queue_open(container_of(host, p2prma_context, host), &queue)
				 ?: p2prma_remote_connect(queue, remote, timeout_ms, NULL);
		p2prma_queue_close(queue);
	}
	if (!status && !has_store(remote->peer))
		return fail(EOPNOTSUPP,
			    "only the regions of this user on this host can be mapped, through the shm path");
	return status;
}

/* The view keeps a file description of its own, and with it the hold on the pages. */
static int open_view(p2prma_remote *remote, uint64_t offset)
{
	struct peer *peer = remote->peer;
	char name[64];
	snprintf(name, sizeof(name), "/proc/thread-self/fd/%d", peer->store_fd);
	bool writable = remote->flags & P2PRMA_WRITE;
	int fd = open(name, (writable ? O_RDWR : O_RDONLY) | O_CLOEXEC);
	if (fd < 0)
		return system_fault("reopen the owner's memory through /proc");
	int status = arena_hold(peer->header, fd, offset, remote->length);
	if (!status && atomic_load(&remote->slot->key) != remote->target.key)
		status = refusal_fault(REFUSED_STALE);
	size_t lead = offset % page_size(), size = lead + MAX(remote->length, 1);
	char *view = status ? MAP_FAILED
			    : mmap(NULL, size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, fd,
				   (off_t)(offset - lead));
	if (view != MAP_FAILED) {
		remote->view = view;
		remote->view_size = size;
	} else if (!status) {
		status = system_fault("map the owner's pages");
	}
	close(fd);
	return status;
}

int p2prma_remote_map(p2prma_remote *remote, int timeout_ms, void **data)
{
	int status = check_call(remote && data, remote->peer->origin->host);
	if (status)
		return status;
	if (!(remote->flags & HANDLE_ALLOCATED))
		return fail(EOPNOTSUPP, "only a region from p2prma_region_alloc can be mapped");
	if (!(remote->flags & P2PRMA_READ))
		return fail(EACCES, "the handle lacks the right to read (P2PRMA_READ)");
	status = fetch_store(remote, timeout_ms);
	if (status)
		return status;
	if (!remote_attach(remote))
		return surface(refusal_fault(REFUSED_STALE));
	if (!remote->window)
		return fail(ENOMEM, "cannot map the owner's memory; check ulimit -v and vm.max_map_count");
	uint64_t offset = remote->window->offset + (uint64_t)(remote->head.mapped_base - remote->window->address);
	pthread_mutex_lock(&remote->peer->origin->lock);
	status = remote->view ? 0 : open_view(remote, offset);
	if (!status)
		*data = remote->view + offset % page_size();
	pthread_mutex_unlock(&remote->peer->origin->lock);
	return surface(status);
}
