/* SPDX-License-Identifier: BSD-3-Clause */
/* What the stand-in driver has beside CUDA's calls. */
#pragma once

#include <stddef.h>

struct stand_in {
	size_t host_bytes;	  /* Copied between a GPU's memory and the host's. */
	size_t pageable_bytes;	  /* Those of them that streams copied to or from memory that is not pinned. */
	size_t copies;		  /* Calls that started one. */
	size_t overlaps;	  /* Waits that returned while a later copy was still under way. */
	size_t page_faults;	  /* Managed pages that a copy reached before any prefetch had. */
	size_t pending;		  /* Copies and prefetches under way. */
	size_t imports, mappings; /* Of other processes' memory: ever, and now. */
	size_t objects;		  /* Streams, events, pinned allocations and holds on the context. */

	size_t failing_copy; /* If not 0, the copy that takes `copies` to this fails. */
	bool denies_imports, denies_pinning;
};

/* Absent from the real driver. */
struct stand_in *stand_in() __attribute__((weak));
