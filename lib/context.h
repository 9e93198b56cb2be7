/* SPDX-License-Identifier: BSD-3-Clause */
/* A context is these three parts. The public calls that take one go straight to the part that they concern. */
#pragma once

#include "origin/peer.h"
#include "owner/owner.h"
#include "progress/service.h"

struct p2prma_context {
	struct host host;
	struct owner owner;
	struct origin origin;
	struct service service;
	LIST_ENTRY(p2prma_context) in_process;
	char unavailable[PATH_COUNT][160]; /* Why. */
};
