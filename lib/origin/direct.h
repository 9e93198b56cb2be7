/* SPDX-License-Identifier: BSD-3-Clause */
/* Reaching into an owner on this host: by loads and stores where its pages are mapped, else by process_vm_*. */
#pragma once

#include "origin/peer.h"

#include <linux/futex.h>

/* Once the owner has died, its pages may be freed under a reader. So a reader asks afterwards too. */
static always_inline_ bool owner_lives(const p2prma_remote *remote)
{
	return likely(load_relaxed(remote->life) <= FUTEX_TID_MASK);
}

/*
 * For a remote that has joined its slot. Returns whether the region is still there, and then the region
 * stays until hazard_clear, which follows either way.
 */
static always_inline_ bool hazard_set(_Atomic uint64_t *hazard, const p2prma_remote *remote)
{
	uint64_t key = remote->target.key;
	store_relaxed(hazard, key);
	atomic_signal_fence(memory_order_seq_cst); /* Pairs with the membarrier in the owner's slot_revoke. */
	return likely(load_relaxed(&remote->slot->key) == key);
}

static always_inline_ void hazard_clear(_Atomic uint64_t *hazard)
{
	store_release(hazard, 0); /* Pairs with the owner's slots_hazard_on. */
}

/* The same for any attached remote. The first gives 0 or a fault, and the second follows only 0. */
[[nodiscard("the region may be gone")]] int direct_enter(_Atomic uint64_t *hazard, const p2prma_remote *remote);
void direct_leave(_Atomic uint64_t *hazard, const p2prma_remote *remote);

/* Why an attached remote's region can't be used any more. */
int direct_fault(const p2prma_remote *remote);

constexpr size_t FAULT_AROUND = 64 * KIB; /* The kernel's default. */

void map_pages_ahead(const char *target, size_t width, size_t rows, size_t stride);

/* For an owner's pages that this process may not have touched yet. */
static always_inline_ void map_before_put(const struct tile *tile, const char *target)
{
	if (tile->action != P2PRMA_PUT || tile_bytes(tile) <= COPY_INLINE_MAX)
		return;
	/* A load would delay a small put, so only the one that reaches into the next pages has it. */
	if (tile_bytes(tile) >= 8 * KIB)
		map_pages_ahead(target, tile->width, tile->rows, tile->remote_stride);
	else if (unlikely(-(uintptr_t)target % FAULT_AROUND < tile->width))
		(void)*(const volatile char *)(target + tile->width - 1);
}

/* Whether the operation lies in the first `length` mapped bytes of its remote. */
static always_inline_ bool is_mapped(const struct operation *operation, size_t length)
{
	return range_fits(operation->offset - load_relaxed(&operation->remote->mapped_start), operation->extent,
			  length) &&
	       (operation->extent || length);
}

/*
 * Runs a piece on an attached remote whose offset 0 is at `base` or, if that is nullptr, through the kernel. Returns 0,
 * a fault, or -EAGAIN if the kernel refused and it has to be served.
 */
int direct_run(_Atomic uint64_t *hazard, p2prma_remote *remote, size_t offset, const struct tile *piece, char *base,
	       uint64_t signal_add);
/* Likewise for some of a list's pieces, all in this remote, through the kernel. */
int direct_move(_Atomic uint64_t *hazard, const p2prma_remote *remote, bool get, const p2prma_piece *pieces,
		size_t count, size_t element_size);
