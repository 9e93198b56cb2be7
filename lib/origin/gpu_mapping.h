/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * An owner's device memory, mapped into this process by its IPC handle. Mapping is slow, so a link keeps it. But the
 * owner must not free memory that is mapped, so its release recalls such mappings: see slots_recall.
 */
#pragma once

#include "origin/link.h"

/* Where that GPU reaches the first byte of an attached remote with an IPC handle, or nullptr. */
char *link_map_gpu_memory(struct link *link, const p2prma_remote *remote, struct gpu *gpu);

/* That of revoked regions, if the owner has recalled any; or else all. */
void link_unmap_gpu_memory(struct link *link, bool all);
