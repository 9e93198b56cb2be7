/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * Makes the RDMA device behave as other providers do. Two quirks are always on:
 *
 * - irdma and bnxt_re report an error on the oldest request that no completion has retired, even if it succeeded.
 * - mlx5 and others number their arms by the events that were read, so an arm behind an unread event is stale.
 */
#pragma once

#include <infiniband/verbs.h>
#include <stdatomic.h>

extern struct quirks {
	/* Asking for more inline bytes than the limit fails, as on irdma. rdmavt has no limit, but grants none. */
	atomic_uint inline_limit, inline_granted;
	atomic_bool posts_fail; /* Without saying which request did, as when Soft-RoCE's doorbell fails. */
	atomic_bool deregistrations_fail;
	/* Either may be null. They run on whichever thread is in the library. */
	void (*_Atomic before_request)(const struct ibv_send_wr *request);
	void (*_Atomic before_refusal)(void);

	atomic_uint inlined, refusals, events; /* Counts. */
} quirks;
