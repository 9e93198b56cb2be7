/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * The RDMA path: an RC queue pair for each channel. docs/verbs.md explains it.
 *
 * A channel has two sides. Its work is under its source's lock, like any channel's. Its connection belongs to the
 * service thread, which makes and replaces queue pairs with no lock held, and hands them over under `lock`. Only the
 * service thread frees a channel.
 */
#pragma once

#include "base/deadline.h"
#include "memory/slots.h"
#include "path/path.h"
#include "path/ring.h"
#include "path/verbs/format.h"

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

constexpr unsigned DEVICES_MAX = 64;
constexpr unsigned RESERVE_PIECES = 2;
constexpr unsigned ENTRIES_PER_SEAT = 64; /* In a group's completion queue. */
constexpr unsigned OWN_SEND_ENTRIES = 16; /* Of those. A channel borrows more as it needs them. */
constexpr unsigned PIECES_MAX = 4;	  /* Of one work request. More would lengthen every entry on mlx5. */
constexpr unsigned OWNER_DEPTH = 32;	  /* An owner posts nothing but replies. */
constexpr unsigned ARRIVALS_MAX = 16;
constexpr size_t BLOCK_SIZE = 256 * KIB;
constexpr uint8_t RETRIES = 6; /* Soft-RoCE takes 7 to mean for ever. */

/* Pinned memory of the library's own. */
struct buffer {
	char *bytes;
	size_t size;
	struct ibv_mr *mr;
	uint64_t address; /* By which peers reach it, if they may. */
	struct buffer *next;
};

/* An open device. One that has failed stays until the context closes, and is opened anew beside it. */
struct device {
	struct verbs_path *path;
	struct device *next;
	struct ibv_context *context; /* Not librdmacm's own, which a forked child would share with its parent. */
	struct ibv_pd *domain;
	struct ibv_comp_channel *wakeups;
	struct source *event_source, *wakeup_source;
	unsigned depth, reads, pieces, read_pieces, group_max;
	size_t message_max;
	bool iwarp, is_siw, has_srq, honours_iova;
	atomic_bool has_windows, failed;

	/* The service thread's. */
	LIST_HEAD(, group) groups;
	unsigned channels, roomy_channels;

	pthread_mutex_t blocks_lock; /* For the bounce blocks that channels borrow. */
	struct buffer *free_blocks;
	unsigned block_count, block_limit;

	pthread_mutex_t windows_lock; /* For the rest, and for every backing. Serving never waits for it. */
	LIST_HEAD(, backing) backings;
	struct ibv_qp *binder;
	struct ibv_cq *binder_cq;
};

/* A device that has an address. */
struct candidate {
	char name[IBV_SYSFS_NAME_MAX];
	int numa_node;
	unsigned distance; /* From the context's NUMA node; or its place in the device option. */
};

struct verbs_path {
	struct path path;
	struct device *devices, *home; /* Handles carry the keys of `home`. */
	size_t memlock;		       /* RLIMIT_MEMLOCK, or SIZE_MAX where none applies. */
	atomic_bool warned;

	/* Under the network's rescan lock. */
	struct candidate candidates[DEVICES_MAX];
	unsigned candidate_count, numa_node, turn;
	int turn_fd;
	char choice[256];

	/* The service thread's. */
	struct source *source;
	struct rdma_event_channel *events;
	struct rdma_cm_id *listeners[2];
	int timer_fd;
	uint64_t next_tick;
	LIST_HEAD(, verbs_channel) channels, connecting;
	struct parked_id {
		struct rdma_cm_id *id;
		struct parked_id *next;
	} *parked;
	void *accepted;			       /* A tree of channels, by token. */
	struct buffer reserve[RESERVE_PIECES]; /* Some of RLIMIT_MEMLOCK, which regions can't take from connections. */

	pthread_mutex_t lock;		      /* For the rest. Its holder takes no other. */
	STAILQ_HEAD(, verbs_channel) callers; /* Channels that need the service thread. */
	void *pins;			      /* A tree, by address, of those that overlap no other in it. */
	struct pin **exported;		      /* By slot. */
	size_t exported_count;
	struct pin *free_pins;
};

/* Memory that one device knows by a key. */
struct registration {
	struct registration *next;
	struct device *device;
	struct ibv_mr *mr;     /* Null for a window, or if it could not be pinned. */
	struct window *window; /* Or null. */
	uint64_t address;
	uint32_t rkey;
	bool writable; /* A READ may land in it. */
};

/* A region, or memory that holds regions. It stays a pin until the path closes, so a stale pointer is safe. */
struct pin {
	atomic_uint holders;
	atomic_bool retired; /* No new move may use it. */
	bool indexed;
	uint8_t rights;
	char *address;
	size_t length;
	struct pin *parent;    /* The outermost that holds it. */
	atomic_size_t benefit; /* What registering it would have saved its children so far. */

	pthread_mutex_t registering;	    /* For changing the next three. Serving never takes it. */
	struct registration *_Atomic local; /* Apart from `exposed`, so that a release need not wait for own moves. */
	struct registration *exposed;	    /* Changed under both locks. */
	SLIST_HEAD(, backing) backings;	    /* For its children's windows: one for each device. */

	pthread_mutex_t lock; /* For the rest. It is held briefly. */
	struct slot *slot;    /* From export to release. */
	uint64_t key;
	struct grant_of_cell *_Atomic grants;
	struct pin *next_free;
};

/* Channels that share a completion queue and receive buffers. Its source's lock guards it. */
struct group {
	LIST_ENTRY(group) in_device;
	struct device *device;
	struct source *source;
	struct ibv_cq *cq;
	struct ibv_srq *srq;
	struct buffer updates;
	struct buffer scratch;	  /* Two bytes for each seat: one for confirmations, and one for a cell's liveness. */
	atomic_int spare_entries; /* Of `cq`. */
	atomic_bool notifying;	  /* `cq` is armed, or its event has yet to be read. */
	unsigned capacity, population;
	uint8_t seat_hints[1024]; /* By queue pair number. */
	struct seat {
		struct verbs_channel *channel;
		struct queue_pair *pair; /* Whose completions count. */
		uint32_t number;
	} seats[] __attribute__((counted_by(capacity)));
};

struct queue_pair {
	struct ibv_qp *qp;
	_Atomic uint64_t completed; /* Past the last work that has. */
	_Atomic enum ibv_wc_status failure;
	_Atomic uint64_t failed_work;
	_Atomic uint64_t completions;
	uint64_t counted;   /* Of those, by its channel. */
	bool taken, halted; /* By its channel, which has then seen it fail. Both are under the channel's `lock`. */
	struct acceptance accepted; /* For an owner, only `seen`. */
};

/* A work request, kept until it has finished. */
struct work {
	struct ibv_send_wr request;
	struct ibv_sge pieces[PIECES_MAX];
	uint64_t bounce_end;
	uint64_t key; /* Of a move's or signal's region; 0 for other work. */
	union {
		uint32_t slot;	 /* Of that region. */
		uint32_t update; /* A SEND's number. */
	};
	bool is_signal, has_holds;
	struct hold {
		struct pin *pin;
		char *destination; /* Of a READ that lands in a bounce buffer. */
	} holds[PIECES_MAX];
	char embedded[COPY_INLINE_MAX]; /* The source of a small WRITE that goes inline. */
};

/* What an origin has asked its owner about the region in one slot. */
struct known_region {
	struct region_facts facts;
	bool answered;
	uint8_t cell; /* Or NO_CELL. */
	uint16_t question;
	uint64_t total, signals; /* Written to its cell so far. */
};

/* An owner's record of the last question that named a cell, or none. */
struct grant_of_cell {
	struct verbs_channel *channel;
	struct pin *_Atomic pin;    /* Whose signal the cell adds to, and whose lock guards the next three. */
	struct grant_of_cell *next; /* Of that pin. */
	struct signal_record counted;
	uint64_t key;
	uint32_t slot;
	uint16_t question;
};

/* The service thread's side of a channel. */
struct connection {
	LIST_ENTRY(verbs_channel) in_path, in_connecting;
	union socket_address here, there;
	struct rdma_cm_id *id, *old_id, *probe_id;
	int probe_fd;
	struct queue_pair *building;
	enum connect_step { SETTLED, PAUSING, RESOLVING, PROBING, CALLING, AWAITING } step;
	struct deadline deadline, attempt_deadline;
	bool started, resuming, probed, last_attempt, roomy, has_ended;
	uint8_t port; /* Of the device. */
	uint16_t tcp_port;
	uint32_t attempts;
	struct token token;
};

struct verbs_channel {
	struct channel channel;
	struct verbs_path *path;
	bool owner, dialled;

	/* Work, which is numbered by the first three. */
	uint64_t staged, posted, finished;
	struct queue_pair *pair;
	bool running; /* `pair` has not failed. */
	uint64_t depth, mask, chain, allowance;
	uint64_t last_key;		/* Of the newest work. */
	uint64_t last_move_key;		/* Of the newest move. */
	struct work *works, *next_work; /* For verbs_write_small... */
	uint64_t small_writes_end;	/* ...which may stage this far... */
	struct target small_target;	/* ...to this region. */
	uint64_t reads_end, gets_end;	/* Past the last READ, and the last whose bytes matter. */
	uint64_t finished_at_failure, probed_at;
	uint64_t replay_end; /* On iWARP, past the work that a failed queue pair had been given. */
	uint64_t drops;	     /* How often moves have been failed. */
	uint64_t stalled_at; /* On iWARP: `finished`, for as long as `stall` has run. */
	struct deadline stall;
	unsigned fruitless_failures;
	size_t inline_max;
	struct ring bounce;
	struct buffer *block; /* Borrowed. It then takes the place of `own_bounce`. */
	uint32_t bounce_key;
	struct pin *recent_pin;
	const char *unpinnable_end;

	/* The stream. */
	struct ring outbound;
	char *unsent;
	struct arrival {
		uint32_t end, length, moves_lost;
	} arrivals[ARRIVALS_MAX];
	unsigned first_arrival, arrival_count;
	uint32_t updates_sent, updates_acknowledged, updates_taken, updates_told;
	uint32_t reading_end, read, read_told;

	/* Signals, and questions about regions. */
	uint32_t signal_end, signal_told, peer_signal_end;
	bool doorbells_agreed; /* As the owner has last said. */
	unsigned idle_doorbells;
	atomic_bool wants_doorbells;
	void *known_regions; /* A tree, by slot. */
	struct known_region *recent_region, *unasked, **cell_users;
	unsigned next_cell;
	uint16_t questions;
	uint64_t checked_key, check_end; /* Of the READ that precedes a signal without data. */
	uint64_t last_signal_landed;
	struct grant_of_cell *grants, *unexposed;
	unsigned __int128 answers_due; /* A bit for each grant. */
	bool answers_urgent;

	/* Fixed before the first queue pair is handed over. */
	struct device *device;
	struct group *group;
	unsigned seat, cell_count;
	struct buffer inbound, own_bounce;
	size_t ring_size;
	struct ring_offer peer_ring;
	bool handle_keys_work; /* The owner's end is on its home device. */

	/* From whichever thread polls the group. */
	atomic_bool armed;
	_Atomic uint32_t updates_received, updates_freed;
	atomic_bool overrun, peer_has_left;
	struct update received[UPDATE_SLOTS];

	pthread_mutex_t lock; /* For the next few. Its holder takes only the group's. */
	atomic_bool has_news, reached;
	struct queue_pair *newest;
	bool closed;
	int end_status;
	char cause[160];
	struct region_facts suspect; /* Of the first unfinished move, when the queue pair failed. */
	struct region_facts wanted;  /* A region that is to be exposed on this device. */

	/* Under the path's lock. */
	STAILQ_ENTRY(verbs_channel) in_callers;
	bool calling, has_left;

	struct connection connection;
};

static inline struct verbs_channel *verbs_of(struct channel *channel)
{
	return container_of(channel, struct verbs_channel, channel);
}

static inline struct verbs_path *verbs_path_of(struct path *path)
{
	return container_of(path, struct verbs_path, path);
}

static inline struct work *work_at(struct verbs_channel *verbs, uint64_t number)
{
	return &verbs->works[number & verbs->mask];
}

static inline struct cell *cell_at(const struct verbs_channel *verbs, unsigned index)
{
	return (struct cell *)(verbs->inbound.bytes + verbs->ring_size) + index;
}

/* Each file calls only those listed before it, and open.c comes last. */

/* buffer.c: registrations, and the library's own pinned memory. */
size_t memlock_limit();
void report_unpinned(struct verbs_path *path, const char *what, size_t length, const char *consequence);
/* Gives the range an address that nobody can guess, where the device allows. Null, with errno, on failure. */
struct ibv_mr *register_for_peers(struct device *device, char *bytes, size_t length, unsigned access,
				  uint64_t *address);
/* False: the device may still reach the memory. */
bool deregister(struct device *device, struct ibv_mr *mr);
/* For memory that READs land in. An iWARP device writes it as a peer would. */
unsigned sink_access(const struct device *device);
[[nodiscard("it may not be pinned")]] bool pinned_buffer_open(struct device *device, struct buffer *buffer, size_t size,
							      unsigned access);
void pinned_buffer_close(struct buffer *buffer);
void reserve_fill(struct verbs_path *path);
bool reserve_spend(struct verbs_path *path);
struct buffer *block_borrow(struct device *device, bool may_grow);
void block_return(struct device *device, struct buffer *block);
void blocks_free(struct device *device);

/* window.c: keys to parts of pinned memory, with no registration. Both run under the parent's `registering`. */
[[nodiscard("it may need a registration")]] bool window_open(struct pin *pin, struct registration *exposed,
							     unsigned access);
void backings_close(struct pin *parent);
/* False: peers may still reach it. */
bool window_close(struct window *window);
/* Twice a second. */
void backings_unpin_idle(struct device *device);
void binder_close(struct device *device);

/* group.c */
/* Has the channel's source stepped, if it waits for that. */
void channel_wake(struct verbs_channel *verbs, bool soon);
void channel_call_service(struct verbs_channel *verbs);
[[nodiscard("it may have no seat")]] int group_join(struct verbs_channel *verbs, unsigned capacity);
void group_leave(struct verbs_channel *verbs);
void groups_close_empty(struct device *device);
/* From now on only this queue pair's completions count. */
[[nodiscard("it may be unusable")]] int group_attach(struct verbs_channel *verbs, struct queue_pair *pair);
/* Takes its last completions. */
void group_detach(struct verbs_channel *verbs, struct queue_pair *pair);
void group_poll(struct verbs_channel *verbs);
bool groups_take_wakeup(void *device, bool overdue);
struct update *group_send_slot(const struct verbs_channel *verbs, uint32_t number);

/* cell.c: the owner's side of one-sided signals. */
void cell_grant(struct grant_of_cell *grant, struct pin *pin);
void cell_withdraw(struct grant_of_cell *grant);
/* Under the pin's lock. */
void cells_revoke(struct pin *pin);
void verbs_pin_collect(struct pin *pin);
/* Adds what the channel's origin has written to the signals. Returns whether any of those has a waiter. */
bool cells_collect(struct verbs_channel *verbs);
/* Past the last of the origin's signals that has landed, or 0. */
uint64_t cells_last_signal(const struct verbs_channel *verbs);

/* pin.c */
struct pin *verbs_pin_open(struct path *path, char *address, size_t length, struct pin *parent, bool is_region);
bool verbs_pin_expose(struct path *path, struct pin *pin, struct slot *slot, struct target *target);
bool verbs_pin_close(struct path *path, struct pin *pin);
void pins_close(struct verbs_path *path);
/* Holds a pin that covers the range, or returns null if it had better be bounced. */
[[nodiscard("it must be released")]] struct pin *pin_acquire(struct verbs_channel *verbs, char *address, size_t length,
							     bool written, uint32_t *lkey);
void pin_release(struct verbs_path *path, struct pin *pin);
/* Fills in what `facts->slot` and `key` name. A cell that is given is granted, if that is live. */
void region_look_up(struct device *device, struct region_facts *facts, struct grant_of_cell *grant);
void region_expose(struct device *device, uint32_t slot, uint64_t key);

/* queue_pair.c */
/* The channel's first also gives it a seat and buffers. */
[[nodiscard("there may be none")]] int queue_pair_open(struct verbs_channel *verbs, struct queue_pair **pair);
[[nodiscard("it may have failed")]] int queue_pair_ready(struct verbs_channel *verbs, struct queue_pair *pair);
/* Afterwards it executes and receives nothing more. */
void queue_pair_stop(struct verbs_channel *verbs, struct queue_pair *pair);
void queue_pair_close(struct verbs_channel *verbs, struct queue_pair *pair);
void channel_free_resources(struct verbs_channel *verbs);
/* How long a NIC tries before it gives up. */
uint64_t retry_time(const struct options *options);

/* work.c */
/* Ends a channel, for the reason in last_cause(). */
void verbs_break(struct verbs_channel *verbs);
[[nodiscard("there may be none")]] bool work_has_room(struct verbs_channel *verbs, unsigned count);
/* The contiguous room in the bounce buffer if that is at least `need`, or else 0. More than `need` is `wanted`. */
size_t bounce_claim(struct verbs_channel *verbs, size_t need, size_t wanted);
char *bounce_take(struct verbs_channel *verbs, size_t length);
/* It is aimed at the start of the peer's ring. */
struct work *work_stage(struct verbs_channel *verbs, enum ibv_wr_opcode opcode, const void *local, size_t length);
/* A READ of one byte that nobody needs. An empty one would touch no memory. */
void work_make_confirmation(struct verbs_channel *verbs, struct work *work);
struct work *work_stage_confirmation(struct verbs_channel *verbs);
void work_post(struct verbs_channel *verbs);
void work_let_go(struct verbs_channel *verbs, struct work *work);
void work_finish_before(struct verbs_channel *verbs, uint64_t end);
/* The peer has had the work up to that update and that signal. */
void work_finish_arrived(struct verbs_channel *verbs, uint32_t update, uint64_t signal_end);
void work_halt(struct verbs_channel *verbs);
void work_abandon(struct verbs_channel *verbs);

/* question.c: what an origin and its owner say about regions. */
struct known_region *known_region_find(struct verbs_channel *verbs, const struct target *target);
/* Once `unasked` is null. Null if out of memory. */
struct known_region *known_region_ask(struct verbs_channel *verbs, const struct target *target, bool wants_cell);
void known_region_forget(struct verbs_channel *verbs, uint32_t slot, uint64_t key);
void questions_write(struct verbs_channel *verbs, struct update *update);
void questions_read(struct verbs_channel *verbs, const struct update *update);
void questions_take_exposure(struct verbs_channel *verbs);
void questions_close(struct verbs_channel *verbs);

/* resume.c */
/* Takes completions, failures and new queue pairs. */
void work_reap(struct verbs_channel *verbs);

/* stream.c */
/* Posts and reaps if it must. */
[[nodiscard("there may be none")]] bool work_room(struct verbs_channel *verbs, unsigned count, size_t bounce_bytes,
						  size_t wanted);
/* Turns the bytes that have been written into work. */
[[nodiscard("there may be no room")]] bool stream_stage(struct verbs_channel *verbs);
void stream_poll(struct verbs_channel *verbs);
bool verbs_reserve(struct channel *channel, size_t need);
bool verbs_send(struct channel *channel);
int verbs_receive(struct channel *channel, size_t need);
void verbs_arm(struct channel *channel, unsigned interest);
void verbs_maintain(struct channel *channel, uint64_t now, bool waiting);
bool verbs_drained(struct channel *channel);

/* move.c */
ssize_t verbs_move(struct channel *channel, const struct target *target, size_t offset, char *local, size_t length,
		   bool get);
void verbs_write_small(struct channel *channel, const struct target *target, size_t offset, const char *source,
		       size_t length);
bool verbs_confirm(struct channel *channel);
bool verbs_can_signal(struct channel *channel, const struct target *target);
int verbs_signal(struct channel *channel, const struct target *target, uint64_t add, enum signal_basis basis);

/* device.c */
void adopt_descriptor(int fd);
/* Finds or opens it. */
[[nodiscard("there may be none")]] int device_get(struct verbs_path *path, struct ibv_device *wanted,
						  struct device **device);
void device_close(struct device *device);
/* On the service thread: ends a channel, for the reason in last_cause(). */
void channel_end(struct verbs_channel *verbs, int status);

/* choose.c */
int verbs_readdress(struct path *path, struct local_addresses *addresses);

/* connect.c, after the files in connection.h */
int verbs_connect(struct path *path, const struct contact *contact, unsigned way, struct source *source,
		  struct counters *counters, struct channel **channel);
int verbs_establish(struct channel *channel);
int verbs_accept(struct channel *channel);
void verbs_disconnect(struct channel *channel);
void connections_step(struct verbs_path *path);
