/* SPDX-License-Identifier: BSD-3-Clause */
/* Posts windows of small puts on verbs, with a Callgrind profile for each, and prints how many are in one. */
#define P2PRMA_NO_INLINE
#include <p2prma.h>
#include <stdio.h>
#include <stdlib.h>
#include <valgrind/callgrind.h>

enum { WINDOW = 256, WINDOWS = 30, APART = 64 };

static void require(int status)
{
	if (status) {
		fprintf(stderr, "%s\n", p2prma_last_error());
		exit(1);
	}
}

int main(void)
{
	p2prma_context *context;
	p2prma_queue *queue;
	p2prma_region *region;
	p2prma_remote *remote;
	p2prma_handle handle;

	require(p2prma_context_open("paths=verbs", &context));
	require(p2prma_queue_open(context, &queue));
	require(p2prma_region_alloc(context, (size_t)WINDOW * APART, P2PRMA_WRITE, &region));
	require(p2prma_region_export(region, &handle));
	require(p2prma_remote_import(context, &handle, &remote));
	require(p2prma_remote_connect(queue, remote, -1, NULL));
	for (int window = 0; window < WINDOWS; window++) {
		CALLGRIND_TOGGLE_COLLECT;
		for (uint64_t i = 0; i < WINDOW; i++)
			require(p2prma_put(queue, remote, i * APART, &i, sizeof(i)));
		CALLGRIND_TOGGLE_COLLECT;
		CALLGRIND_DUMP_STATS;
		require(p2prma_flush(queue, -1));
	}
	require(p2prma_context_close(context));
	printf("%d\n", WINDOW);
	return 0;
}
