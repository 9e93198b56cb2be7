/* SPDX-License-Identifier: BSD-3-Clause */
#include "insides.h"

#include "context.h"
#include "path/shm/shm.h"

#include <sys/mman.h>

unsigned polled_connections(p2prma_context *context)
{
	unsigned count = 0;

	for_each_hot(source, &context->host.loop) count++;
	return count;
}

int rings_send(int rings_fd, const void *bytes, size_t length)
{
	struct shm_rings *rings = memfd_map(rings_fd, 0, sizeof(*rings));

	if (!rings)
		return -1;
	_Atomic uint64_t *tail = &rings->directions[0].tail;
	memcpy(rings->bytes[0] + *tail, bytes, length);
	rings->directions[0].echo_start = UINT64_MAX;
	*tail += length;
	return munmap(rings, sizeof(*rings));
}

int rings_scribble(int rings_fd, const void *bytes, size_t length)
{
	struct shm_rings *rings = memfd_map(rings_fd, 0, sizeof(*rings));

	if (!rings)
		return -1;
	memcpy(rings->directions, bytes, MIN(length, sizeof(rings->directions)));
	/* Of any scale, so that the owner believes as much as it can. */
	struct direction *inbound = &rings->directions[0];
	inbound->tail >>= 40 + inbound->freed % 16;
	inbound->lap_end >>= 40 + inbound->freed / 16 % 16;
	return munmap(rings, sizeof(*rings));
}
