/* SPDX-License-Identifier: BSD-3-Clause */
/* For the workloads that only p2prma runs, which post descriptors. */
#pragma once

#include "workloads/workload.h"

/* Submits an operation that has no cookie, waiting for room if need be. */
static inline void submit(const p2prma_op *op)
{
	p2prma_completion failure;
	int status;

	while ((status = p2prma_submit(rma_queue, op, 1)) == -EAGAIN)
		if (must(p2prma_queue_poll(rma_queue, &failure, 1, PATIENCE_MS)))
			must(failure.status);
	must(status);
}
