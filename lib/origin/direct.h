/* SPDX-License-Identifier: BSD-3-Clause */
/* Reaching into an owner on this host: by loads and stores where its pages are mapped, else by process_vm_*. */
#pragma once

#include "origin/remote.h"

#include <linux/futex.h>

/* The most that is copied under one hazard, which bounds how long a release waits. */
#define DIRECT_PIECE_MAX (64 * MIB)

/* The fault for a p2prma_enter_ that failed. */
int direct_fault(const p2prma_remote *remote);

/* Whether an attached remote's range is all mapped. */
static inline bool direct_maps(const p2prma_remote *remote, size_t offset, size_t extent)
{
	return remote->window && range_fits(offset - remote->head.mapped_start, extent, remote->mapped_length);
}

/*
 * Runs a tile on an attached remote whose offset 0 is at `base` or, if that is NULL, through the kernel. Returns 0, a
 * fault, or -EAGAIN if the kernel refused and it has to be served.
 */
int direct_run(_Atomic uint64_t *hazard, p2prma_remote *remote, size_t offset, const struct tile *tile, char *base,
	       uint64_t signal_add);
