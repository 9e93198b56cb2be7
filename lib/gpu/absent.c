/* SPDX-License-Identifier: BSD-3-Clause */
/* Takes the place of cuda.c in a build without cuda.h. */
#include "gpu/gpu.h"

const char gpu_support[] = "not in this build, which takes all memory for host memory; rebuild with -Dcuda=enabled";

int gpu_identify(struct gpu **, char *, size_t, struct gpu **)
{
	return P2PRMA_MEMORY_HOST;
}

void gpu_after_fork()
{
}
