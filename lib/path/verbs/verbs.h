/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * The RDMA path: an RC queue pair for each channel.
 *
 * A move is one RDMA WRITE or READ. The stream is a WRITE into the peer's ring and then a small SEND, an update, that
 * says where. One stale rkey kills a queue pair, but not its channel: the origin connects a new one, both sides post
 * again what had not finished, and numbered updates make that harmless.
 */
#pragma once

#include "base/deadline.h"
#include "path/path.h"
#include "path/ring.h"

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

constexpr int UPDATE_SLOTS = 64; /* Receives that each side keeps posted. */
constexpr int RESOLVE_MS = 4000;
constexpr unsigned ARRIVALS_MAX = 16;
constexpr unsigned HELD_BACK_PIECES = 2;
constexpr size_t RING_SIZE_MIN = 4 * KIB;

/* A range that moves may use in place. Its memory stays a pin until the path closes, so a stale pointer is safe. */
struct pin {
	atomic_uint holders;
	atomic_bool retired; /* No new move may use it. */
	/* Apart from `exposed`, so that a release need not wait for this process's moves. */
	struct ibv_mr *_Atomic local;
	bool writable, unpinnable, indexed;
	char *address;
	size_t length;
	struct ibv_mr *exposed;
	uint64_t iova;
	struct pin *next_free;
};

struct verbs_path {
	struct path path;
	struct source *source; /* Of the listener. */
	struct rdma_event_channel *events;
	struct rdma_cm_id *listener;
	struct ibv_context *device; /* Not librdmacm's own, which a forked child would share with its parent. */
	struct ibv_pd *domain;
	unsigned depth, reads_out, reads_in;
	size_t message_max;
	bool iwarp;

	pthread_mutex_t lock; /* For the rest, and for channels' `request`. */
	LIST_HEAD(, verbs_channel) accepted;
	void *pins; /* A tree, by address, of those that overlap no other in it. */
	struct pin *free_pins;
	uint64_t next_iova;
	struct ibv_mr *held_back[HELD_BACK_PIECES]; /* Some of RLIMIT_MEMLOCK, for connections. */
	char *held_back_pages;
	atomic_bool warned;
	atomic_size_t buffer_bytes; /* Of its channels. */
};

struct update {
	uint64_t end; /* Of `length` new bytes in the ring. */
	uint32_t length;
	uint32_t moves_lost;
	uint64_t read; /* How far the sender has read its own ring. */
	uint32_t number, seen;
};

/* A work request, kept until it has finished. */
struct work {
	struct ibv_send_wr request;
	struct ibv_sge piece;
	uint64_t bounce_end;
	uint64_t key;	   /* Of a move's region; 0 for other work. */
	char *destination; /* Of a READ that lands in the bounce ring. */
	struct pin *pin;
	char embedded[COPY_INLINE_MAX]; /* The source of a small WRITE that goes inline. */
};

enum verbs_state {
	CONNECTING,
	CONNECTED,
	HALTED,	 /* The queue pair has failed, and the origin may replace it. */
	RESUMING /* It is doing so. */
};

struct verbs_channel {
	struct channel channel;
	struct verbs_path *path;
	enum verbs_state state;
	bool owner;

	uint64_t staged, posted, finished; /* Work is numbered by these. */
	uint64_t depth, mask, chain;
	uint64_t last_key;	      /* Of the newest work. */
	struct work *next_work;	      /* For verbs_write_small... */
	uint64_t small_writes_end;    /* ...which may stage this far. */
	uint64_t reads_end, gets_end; /* Past the last READ, and the last that a caller asked for. */
	size_t inline_max;
	struct ring bounce;
	struct pin *recent_pin;
	const char *unpinnable_end;

	struct ring outbound;
	char *inbound, *unsent;
	struct update *receives, arrivals[ARRIVALS_MAX];
	char *scratch;
	unsigned first_arrival, arrival_count;
	uint32_t updates_sent, updates_acknowledged, updates_seen, updates_told;
	uint64_t reading_end, read, read_told;
	uint32_t peer_rkey;

	size_t memory_size; /* Of the one mapping that has all the buffers, from `inbound` on. */
	struct ibv_mr *inbound_mr, *local_mr;
	struct ibv_comp_channel *wakeups;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct rdma_event_channel *events;
	struct rdma_cm_id *id, *old_id;
	union socket_address here, there;
	uint64_t token;		  /* Names the channel when it resumes. */
	struct deadline deadline; /* For replacing a queue pair. */
	uint64_t probed_at;
	int failure; /* Of an event while it connects. */
	char cause[128];
	LIST_ENTRY(verbs_channel) in_accepted;
	struct cm_event *request; /* From the listener, for a first or a new queue pair. */

	struct work works[] __attribute__((counted_by(depth)));
};

static inline struct verbs_channel *verbs_of(struct channel *channel)
{
	return container_of(channel, struct verbs_channel, channel);
}

static inline struct verbs_path *verbs_path_of(struct path *path)
{
	return container_of(path, struct verbs_path, path);
}

/* An iWARP READ writes its destination as a peer would. */
static inline unsigned sink_access(const struct verbs_path *path)
{
	return IBV_ACCESS_LOCAL_WRITE | (path->iwarp ? IBV_ACCESS_REMOTE_WRITE : 0);
}

/* Each file calls only those listed before it, and device.c comes last. */

/* pin.c */
void pins_open(struct verbs_path *path);
void pins_close(struct verbs_path *path);
struct pin *verbs_pin_open(struct path *path, char *address, size_t length);
bool verbs_pin_expose(struct path *path, struct pin *pin, unsigned rights, struct target *target);
bool verbs_pin_close(struct path *path, struct pin *pin);
/* Holds a pin that covers the range, or returns null if it had better be bounced. */
[[nodiscard]] struct pin *pin_acquire(struct verbs_channel *verbs, char *address, size_t length, bool written);
void pin_release(struct verbs_path *path, struct pin *pin);
[[nodiscard]] int buffers_open(struct verbs_channel *verbs);
void buffers_close(struct verbs_channel *verbs);

/* work.c */
/* Ends a channel, for the reason in last_cause(). */
void verbs_break(struct verbs_channel *verbs);
/* The origin's first step towards a first or a new queue pair. Its events lead connection_poll through the rest. */
[[nodiscard]] int verbs_resolve(struct verbs_channel *verbs);
int work_post_receive(struct verbs_channel *verbs, unsigned slot);
[[nodiscard]] bool work_room(struct verbs_channel *verbs, unsigned count, size_t bounce_bytes);
struct work *work_stage(struct verbs_channel *verbs, enum ibv_wr_opcode opcode, const void *local, size_t length);
char *work_bounce(struct verbs_channel *verbs, size_t length);
void work_post(struct verbs_channel *verbs);
void work_reap(struct verbs_channel *verbs);
void work_abandon(struct verbs_channel *verbs);
size_t work_move(struct channel *channel, const struct target *target, size_t offset, char *local, size_t length,
		 bool get);
void verbs_write_small(struct channel *channel, const struct target *target, size_t offset, const char *source,
		       size_t length);
void verbs_arm(struct channel *channel, unsigned interest);
bool verbs_confirm(struct channel *channel);

/* connect.c */
struct rdma_event_channel *events_open();
void events_close(struct loop *loop, struct rdma_event_channel *events);
void connection_poll(struct verbs_channel *verbs);
void verbs_listen(struct verbs_path *path);
int verbs_accept(struct channel *channel);
int verbs_connect(struct path *path, const struct contact *contact, unsigned way, struct source *source,
		  struct counters *counters, struct channel **channel);
int verbs_establish(struct channel *channel);
void verbs_disconnect(struct channel *channel);

/* stream.c */
size_t verbs_move(struct channel *channel, const struct target *target, size_t offset, char *local, size_t length,
		  bool get);
bool verbs_reserve(struct channel *channel, size_t need);
bool verbs_send(struct channel *channel);
int verbs_receive(struct channel *channel, size_t need);
void verbs_maintain(struct channel *channel, uint64_t now, bool waiting);
bool verbs_drained(struct channel *channel);
