/* SPDX-License-Identifier: BSD-3-Clause */
/* This host's addresses, and which of them peers should be told. */
#pragma once

#include "base/options.h"

struct local_address {
	struct subnet subnet; /* With the whole address. */
	char interface[IF_NAMESIZE];
	bool allowed;  /* By the interface option; without it, all but loopback are. */
	bool doubtful; /* Unplugged, or in 169.254.0.0/16. */
	bool routed;   /* Its interface has the default route, so other hosts are likely to reach it. */
	uint8_t rdma;  /* 0 unless it belongs to an RDMA device. Each has its own number, and higher is preferred. */
};

struct local_addresses {
	size_t count;
	struct local_address *list __attribute__((counted_by(count))); /* For free(). */
};

#define FOR_EACH_LOCAL(local, addresses)                                                                               \
	for (struct local_address *local = (addresses)->list; local < (addresses)->list + (addresses)->count; local++)

/* Lists each address of the interfaces that are up, once. */
[[nodiscard]] int addresses_list(const struct options *options, struct local_addresses *addresses);
struct local_address *addresses_find(const struct local_addresses *addresses, const struct address *address);

/* Whether the kernel has a route from this address, through its interface. True if it won't say. */
bool has_route(const struct local_address *from, const struct address *to);

/* The addresses for handles. There may be none. */
struct address_set addresses_pick(const struct local_addresses *addresses, const struct options *options);
