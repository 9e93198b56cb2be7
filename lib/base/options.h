/* SPDX-License-Identifier: BSD-3-Clause */
/* A context's settings, from the environment and from the caller. */
#pragma once

#include "base/address.h"
#include "base/error.h"

#include <net/if.h>
#include <sched.h>

/* In order of preference. */
enum path_id { PATH_SHM, PATH_VERBS, PATH_TCP, PATH_COUNT };
extern const char *const path_names[PATH_COUNT];

struct interface_choice {
	char name[IF_NAMESIZE]; /* Or empty, for the subnet. */
	struct subnet subnet;
};

struct range {
	unsigned first, last;
};

constexpr unsigned NO_TOS = 256; /* The host's default class. */

struct options {
	unsigned paths;	   /* A bit for each path_id. */
	bool paths_chosen; /* By the user, who should then hear of one that is unavailable. */
	struct interface_choice interfaces[16];
	unsigned interface_count;
	char devices[16][64];
	unsigned device_count;
	unsigned tos;
	struct range ports; /* 0 for any. */
	struct address_set advertised;
	unsigned advertised_port; /* Or 0. */
	cpu_set_t service_cpus;
	bool has_service_cpus;
	bool departures;
	unsigned timeout; /* Seconds. */
	enum log_level log;
	unsigned verbs_depth, verbs_inline, verbs_message, verbs_reads;
};

/* Defaults, then the environment, then `words`, which may be null. */
[[nodiscard]] int options_read(const char *words, struct options *options);
