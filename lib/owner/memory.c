/* SPDX-License-Identifier: BSD-3-Clause */
/* The calls for a runtime's allocator hooks. */
#include "context.h"

int p2prma_memory_alloc(p2prma_context *context, size_t size, void **data)
{
	int status = check_call(context && data, &context->host);
	if (status || likely(*data = heap_take(&context->owner.heap, size)))
		return status;
	pthread_mutex_lock(&context->owner.regions_lock);
	status = heap_grow_and_take(&context->owner.heap, size, data);
	pthread_mutex_unlock(&context->owner.regions_lock);
	return surface(status);
}

void p2prma_memory_free(p2prma_context *context, void *data)
{
	if (!data || check_call(context, &context->host) || likely(heap_give(&context->owner.heap, data, false)))
		return;
	error_set("p2prma_memory_free ignores %p, which is already free or not from this context's p2prma_memory_alloc",
		  data);
	host_log(&context->host, LOG_WARN, "%s", p2prma_last_error());
}
