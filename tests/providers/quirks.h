/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * Makes the RDMA device behave as other providers do. Two quirks are always on:
 *
 * - irdma and bnxt_re report an error on the oldest request that no completion has retired, even if it succeeded.
 * - mlx5 and others number their arms by the events that were read, so an arm behind an unread event is stale.
 */
#pragma once

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdatomic.h>

extern struct quirks {
	/* Asking for more inline bytes than the limit fails, as on irdma. rdmavt has no limit, but grants none. */
	atomic_uint inline_limit, inline_granted;
	atomic_bool posts_fail; /* Without saying which request did, as when Soft-RoCE's doorbell fails. */
	atomic_bool deregistrations_fail;
	atomic_bool acknowledgements_lost; /* The next work is done, but its queue pair then fails as in a partition. */
	atomic_bool acknowledgements_late; /* Work is done, but never completes. */
	atomic_bool queues_are_charged;	   /* To RLIMIT_MEMLOCK, at the sizes that mlx5 gives them. */
	atomic_uint failing_steps;	   /* A bit for each event of rdma_cm that becomes a passing failure, once. */
	/* These apply to devices that are opened later. */
	bool lacks_srq, takes_injected_events;
	uint32_t vendor;
	const char *sysfs; /* Has a folder for each device. */
	/* Any may be null. They run on whichever thread is in the library. */
	void (*_Atomic before_request)(const struct ibv_send_wr *request);
	void (*_Atomic before_refusal)(void);
	void (*_Atomic before_queue_pair)(void);
	void (*_Atomic before_registration)(void);

	atomic_uint inlined, refusals, events, registrations, completion_queues, shared_receive_queues; /* Counts. */
	atomic_uint most_pieces;    /* In one work request. */
	atomic_uint traffic_class;  /* Of the last queue pair that was connected. */
	const char *_Atomic device; /* Its name. */
	atomic_bool iwarp;
	atomic_size_t writable_bytes; /* That are registered for peers to write. */
} quirks;

/* At the device that was opened last. */
void quirks_inject_event(enum ibv_event_type type);
