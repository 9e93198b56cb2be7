/* SPDX-License-Identifier: BSD-3-Clause */
/* Takes the place of gpu.c in a build without cuda.h. */
#include <err.h>
#include <stdlib.h>

#include "workloads/gpu.h"

void *gpu_allocate(p2prma_memory_kind, size_t)
{
	errx(EXIT_FAILURE, "that kind of memory needs a build with -Dcuda=enabled");
}

/* Nothing can have been allocated for these. */
void gpu_free(p2prma_memory_kind, void *)
{
	abort();
}

void gpu_copy(void *, const void *, size_t)
{
	abort();
}

void gpu_copy_by_kernel(void *, const void *, size_t)
{
	abort();
}

void gpu_send_to_host(void *, size_t)
{
	abort();
}
