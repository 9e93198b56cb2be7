/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * For tables of the driver's calls. cuda.h turns a call's name into that of the symbol with the declared signature, so
 * both of these must see it expanded.
 */
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#define CUDA_LIBRARY "libcuda.so.1"

#define CUDA_QUOTE(symbol) #symbol
#define CUDA_DECLARE(call) typeof(call) *call;
/* Gives whether the library has it. */
#define cuda_resolve(table, library, call) ((table).call = (typeof(call) *)dlsym(library, CUDA_QUOTE(call)))
