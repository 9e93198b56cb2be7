/* SPDX-License-Identifier: BSD-3-Clause */
/* Finds a way to a peer: each path in order of preference, each of its addresses in turn. */
#pragma once

#include "base/deadline.h"
#include "origin/peer.h"

/* How long a host gets to take the news that a connection is closed on purpose. */
constexpr uint64_t FAREWELL_PATIENCE = 250 * MILLISECOND;

/* A way is a path times ADDRESS_SET_MAX, plus the index of an address. */
struct dial {
	struct contact contact; /* The peer's, when this began. */
	struct hello hello;
	struct channel *channel; /* The attempt under way. */
	unsigned attempts;	 /* Changes whenever `channel` does. */
	unsigned way, hang_ups;
	uint64_t untried, slow; /* A bit for each way. The slow ones get another round, with more patience. */
	uint8_t nearness[PATH_COUNT * ADDRESS_SET_MAX];
	uint64_t patience;
	struct deadline attempt_deadline, deadline;
	unsigned failed_paths;
	/* After a fall from verbs: the next try at it, which runs beside the slower connection. */
	struct dial *retry;
	uint64_t retry_at, retry_pause;
	bool retry_connected, verbs_only;
	char reasons[ERROR_TEXT_SIZE - 128]; /* What became of each way. */
};

/* Both take the origin's lock for a moment. */
void dial_start(struct dial *dial, const struct peer *peer, uint32_t queue, uint32_t generation);

/* 0 with a connected `dial->channel`, -EAGAIN, or a fault. Call it at least twice a second. */
[[nodiscard]] int dial_step(struct dial *dial, struct peer *peer, struct source *source, struct counters *counters);

/* Tells the owner, by the last way tried, that its end of that connection is no loss. Waits briefly, for its host. */
void dial_farewell(struct dial *dial, struct host *host, struct source *source, struct counters *counters);

/* Twice a second, once it has connected. Returns whether `retry` has a verbs channel, which may take over. */
bool dial_retry(struct dial *dial, struct peer *peer, struct source *source, struct counters *counters);
void dial_end_retry(struct dial *dial);
