/* SPDX-License-Identifier: BSD-3-Clause */
#ifndef SIZE_H
#define SIZE_H

#include <stddef.h>

/* Reads sizes such as 4096, 4k and 1MiB. Units are powers of 1024; kB and MB are refused as ambiguous. */
[[nodiscard]] bool size_parse(const char *text, size_t *size);

#endif
