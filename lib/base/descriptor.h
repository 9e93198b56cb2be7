/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * The descriptors that the library holds. None is 0, 1 or 2, which a program may print to or replace even after it has
 * closed them. A forked child closes them all: if it kept one, peers would miss its parent's death.
 */
#pragma once

#include "base/common.h"

/* Evaluates a call that opens descriptors, however briefly, while 0 to 2 are occupied. It keeps errno, and may nest. */
#define above_stdio(call)                                                                                              \
	({                                                                                                             \
		stdio_occupy();                                                                                        \
		[[maybe_unused, gnu::cleanup(stdio_vacate)]] char scope_ = 0;                                          \
		call;                                                                                                  \
	})

/* Evaluates a call that gives a descriptor or -1, and passes that on with errno. */
#define descriptor_own(call) descriptor_note(above_stdio(call))

void stdio_occupy();
void stdio_vacate(char *scope);
int descriptor_note(int fd);

/* For a descriptor that another library is about to close. */
void descriptor_disown(int fd);

/* Both ignore -1. */
void descriptor_close(int fd);

/* Whether `count` more could be opened now. If not, errno says why. */
bool descriptors_to_spare(unsigned count);

void descriptors_before_fork();
void descriptors_after_fork(bool in_child);
