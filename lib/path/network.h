/* SPDX-License-Identifier: BSD-3-Clause */
/* Follows the host's addresses as they change, and keeps the contact for new handles true. */
#pragma once

#include "path/path.h"

/* Before the paths open, which may then use `addresses` with no lock. */
[[nodiscard]] int network_open(struct host *host);
/* After they have. */
[[nodiscard]] int network_start(struct host *host);
void network_close(struct host *host);
void network_describe(struct host *host, struct text *text);

/* Calls `listen` with each port of the option in `path->port`, until one is not -EADDRINUSE. */
[[nodiscard]] int network_choose_port(struct path *path, int (*listen)(struct path *path));

/* Finds this host's address, or an RDMA device's, that is nearest to `there` and of its family. */
[[nodiscard]] bool network_nearest(struct host *host, const struct address *there, bool rdma,
				   struct local_address *nearest);
/* Finds the address of the best RDMA device that is on the link of `there`, or else has a route to it. */
[[nodiscard]] bool network_rdma_source(struct host *host, const struct address *there, struct address *source);

/* Exports in half a second, from which on they make no system call. */
constexpr unsigned STEADY_EXPORTS = 64;

void network_count_export(struct host *host);

/* The contact for a new handle. */
static inline const struct contact *network_contact(struct host *host)
{
	if (unlikely(load_relaxed(&host->network.exports) < STEADY_EXPORTS))
		network_count_export(host);
	return &load_acquire(&host->network.newest)->contact; /* Pairs with the store in publish. */
}
