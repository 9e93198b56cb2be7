/* SPDX-License-Identifier: BSD-3-Clause */
/* Posts windows of small puts on verbs, with a Callgrind profile for each, and prints how many are in one. */
#include <p2prma.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <valgrind/callgrind.h>

enum { WINDOW = 256, WINDOWS = 10, APART = 64 };

static void require(int status)
{
	if (status) {
		fprintf(stderr, "%s\n", p2prma_last_error());
		exit(1);
	}
}

/* The service thread inherits the idle policy. On the same CPU it then stays out of a window, and off its lock. */
static void *open_idly(void *context)
{
	sched_setscheduler(0, SCHED_IDLE, &(struct sched_param){0});
	require(p2prma_context_open("paths=verbs", context));
	return NULL;
}

int main(void)
{
	p2prma_context *context;
	p2prma_queue *queue;
	p2prma_region *region;
	p2prma_remote *remote;
	p2prma_handle handle;
	pthread_t opener;
	cpu_set_t this_cpu = {0};

	CPU_SET(sched_getcpu(), &this_cpu);
	require(sched_setaffinity(0, sizeof(this_cpu), &this_cpu));
	require(pthread_create(&opener, NULL, open_idly, &context) ?: pthread_join(opener, NULL));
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
