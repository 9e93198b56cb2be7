/* SPDX-License-Identifier: BSD-3-Clause */
#pragma once

#include <ucp/api/ucp.h>

typedef struct {
	ucp_mem_h memory;
	unsigned char *data;
} rma_region;
typedef struct {
	uint64_t address;
	ucp_rkey_h key;
} rma_remote;

extern ucp_worker_h ucx_worker;
extern ucp_ep_h ucx_endpoint;
static const ucp_request_param_t ucx_defaults;

static inline void must(ucs_status_t status)
{
	if (__builtin_expect(status != UCS_OK, 0))
		errx(EXIT_FAILURE, "UCX: %s", ucs_status_string(status));
}

static inline void rma_progress()
{
	if (ucx_worker)
		ucp_worker_progress(ucx_worker);
}

/* The operation goes on, and a flush covers it. */
static inline void ucx_detach(ucs_status_ptr_t request)
{
	if (UCS_PTR_IS_PTR(request))
		ucp_request_free(request);
	else
		must(UCS_PTR_RAW_STATUS(request));
}

static inline void ucx_await(ucs_status_ptr_t request)
{
	if (UCS_PTR_IS_PTR(request)) {
		ucs_status_t status;

		while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
			ucp_worker_progress(ucx_worker);
		must(status);
	}
	ucx_detach(request);
}

static inline void rma_put(rma_remote remote, size_t offset, const void *source, size_t length)
{
	ucx_detach(ucp_put_nbx(ucx_endpoint, source, length, remote.address + offset, remote.key, &ucx_defaults));
}

static inline void rma_get(rma_remote remote, size_t offset, void *destination, size_t length)
{
	ucx_detach(ucp_get_nbx(ucx_endpoint, destination, length, remote.address + offset, remote.key, &ucx_defaults));
}

static inline void rma_flush(rma_remote)
{
	ucx_await(ucp_worker_flush_nbx(ucx_worker, &ucx_defaults));
}

static inline uint64_t rma_fetch_increment(rma_remote remote, size_t offset)
{
	const uint64_t increment = 1;
	uint64_t previous;
	const ucp_request_param_t fetching = {
		.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
		.datatype = ucp_dt_make_contig(sizeof(previous)),
		.reply_buffer = &previous,
	};

	ucx_await(ucp_atomic_op_nbx(ucx_endpoint, UCP_ATOMIC_OP_ADD, &increment, 1, remote.address + offset, remote.key,
				    &fetching));
	return previous;
}

/* UCP has no signal, so a flag follows the data behind a fence. */
static inline void rma_put_signal(rma_remote remote, size_t offset, const void *source, size_t length,
				  uint64_t sequence)
{
	rma_put(remote, offset, source, length);
	must(ucp_worker_fence(ucx_worker));
	ucx_await(ucp_put_nbx(ucx_endpoint, &sequence, sizeof(sequence), remote.address + RMA_FLAG_OFFSET, remote.key,
			      &ucx_defaults));
}

static inline void rma_wait_signal(rma_region region, uint64_t sequence)
{
	while (__atomic_load_n((uint64_t *)(region.data + RMA_FLAG_OFFSET), __ATOMIC_ACQUIRE) < sequence)
		ucp_worker_progress(ucx_worker);
}
