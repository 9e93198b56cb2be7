/* SPDX-License-Identifier: BSD-3-Clause */
/* Reads an owner's replies. They may write only where an operation asked for data. */
#pragma once

#include "origin/link.h"

/* Returns whether there were any, or the link's fault. */
int link_receive(struct link *link);
