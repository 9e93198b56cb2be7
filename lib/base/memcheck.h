/* SPDX-License-Identifier: BSD-3-Clause */
/* Keeps memory checkers from false reports about users' programs. */
#pragma once

#include <stddef.h>

/* Valgrind can't see what a NIC or another process writes, and would report each use of it. */
#if __has_include(<valgrind/memcheck.h>)
#include <valgrind/memcheck.h>
#define written_from_outside(address, length) ((void)VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(address, length))
#else
#define written_from_outside(address, length) ((void)0)
#endif

[[gnu::weak]] void __lsan_register_root_region(const void *address, size_t length);
[[gnu::weak]] void __lsan_unregister_root_region(const void *address, size_t length);

/* LeakSanitizer, if the program has it, looks for pointers in a mapping only when told. */
static inline void mapping_holds_pointers(const void *address, size_t length, bool holds)
{
	if (__lsan_register_root_region)
		(holds ? __lsan_register_root_region : __lsan_unregister_root_region)(address, length);
}
