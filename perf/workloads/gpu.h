/* SPDX-License-Identifier: BSD-3-Clause */
/* CUDA's memory, on device 0. The driver is loaded at the first call, and any failure ends the process. */
#pragma once

#include <p2prma.h>

/* Of any kind but P2PRMA_MEMORY_HOST. Its contents are undefined, and untouched. */
void *gpu_allocate(p2prma_memory_kind kind, size_t length);
void gpu_free(p2prma_memory_kind kind, void *memory);
/* Between memory of any kinds. It has finished when it returns. */
void gpu_copy(void *to, const void *from, size_t length);
/* The same by a kernel, in 32-bit words. It faults on managed pages that are not on the GPU. */
void gpu_copy_by_kernel(void *to, const void *from, size_t length);
/* Moves managed pages to the host, and waits for that. */
void gpu_send_to_host(void *memory, size_t length);
