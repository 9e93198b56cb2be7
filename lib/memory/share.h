/* SPDX-License-Identifier: BSD-3-Clause */
/* P2PRMA_SHARE_PAGES: moves pages into the store at the same address, and back. Threads may go on reading. */
#pragma once

#include "memory/store.h"

/* Its user serialises the calls. */
struct shares {
	struct store *store;
	struct interval *pages; /* Those that are in the store now, by address. */
	int maps;		/* From pages_open_maps. */
	int userfaults;		/* -1 until it is needed. */
};

/* Takes whole pages. Returns the prefix that it moved; if that is empty, with a fault. */
struct segment share_pages(struct shares *shares, char *address, size_t size);

/* Makes whole pages of one member of `pages` private again. */
[[nodiscard("they may still be shared")]] int share_return(struct shares *shares, struct interval *member,
							   uintptr_t start, uintptr_t end);

/* A forked child gets private copies. */
void shares_before_fork(struct shares *shares);
void shares_after_fork(struct shares *shares, bool in_child);

void shares_close(struct shares *shares);
