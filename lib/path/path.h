/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * What a path supplies: a reliable stream of bytes each way and, optionally, one-sided moves. No call waits for a peer.
 * Bytes that are sent arrive after earlier moves have finished. A path never sees a stride, an atomic, a notice or a
 * cookie.
 */
#pragma once

#include "base/counters.h"
#include "base/interfaces.h"
#include "base/wire.h"
#include "progress/loop.h"
#include "progress/readiness.h"

#include <sys/types.h>

struct channel;
struct pin;
struct slot;

/* The contact as it was at some time. Exports read it with no lock, so it lasts as long as the context. */
struct contact_version {
	struct contact contact;
	struct contact_version *older;
};

/* What network.c knows of the host's addresses. */
struct network {
	struct contact_version *_Atomic newest;
	atomic_uint exports; /* In this half second, roughly, and only as many as matter. */
	atomic_bool exporting_steadily;
	pthread_mutex_t lock; /* For `addresses`. Its holder takes no other. */
	struct local_addresses addresses;
	pthread_mutex_t rescan_lock; /* For the rest, and for replacing `newest` and `addresses`. */
	atomic_bool rescan_due;
	int netlink_fd;
	struct source *source;
};

/* What a context gives its paths. */
struct host {
	struct loop loop;
	struct options options;
	struct identity identity;
	struct network network;
	struct readiness_set tcp_readiness;
	atomic_bool warned_of_fall[PATH_COUNT]; /* From that path to a slower one. */
	struct path *paths[PATH_COUNT];		/* NULL where unavailable. */
	struct path *pinning;			/* The one that has pins, if any. */
	int store_fd;				/* -1 if peers may not map it. */
	bool inherited;				/* This is a forked child, in which the context is inert. */
	/* For each hello that matches, with no lock held. Returns whether its origin wants a channel. */
	bool (*greet)(struct host *host, const struct hello *hello);
	/* Takes over an origin's new channel, even if it fails, and has it accepted. */
	int (*adopt)(struct host *host, struct channel *channel);
};

/* The start of most public calls. `host` is not looked at unless `arguments_given`. */
#define check_call(arguments_given, host)                                                                              \
	(likely(arguments_given) ? host_check(host) : fail(EINVAL, "%s was given NULL", __func__))

static inline int host_check(const struct host *host)
{
	if (likely(!host->inherited))
		return 0;
	return fail(EINVAL, "this object was inherited through fork, and is inert; open a context in the child");
}

#define host_log(host, level, ...) log_line((host)->options.log, level, __VA_ARGS__)

struct path {
	const struct path_ops *ops;
	struct host *host;
	unsigned port;
	bool warned_of_shortage; /* The service thread's. */
};

/* Logs why a peer that called was not accepted, which is last_cause(). The first shortage is a warning. */
void path_report_refusal(struct path *path, int status);

static inline bool is_shortage(int status)
{
	return status == -EMFILE || status == -ENFILE || status == -ENOMEM || status == -ENOBUFS || status == -ENOSPC ||
	       status == -ETOOMANYREFS;
}

/* Lets a process of the owner's user, on its host, reach into its memory. */
struct grant {
	bool given;
	bool same_pids; /* The owner's thread ids mean the same here. */
	int store_fd;	/* At the origin, until it is taken or closed; otherwise -1. */
	uint32_t hazard;
};

/* The connection between one queue and one owner. At each end, its source's lock guards it. */
struct channel {
	char *out, *out_end;	 /* Room to write in, from `reserve`. */
	const char *in, *in_end; /* Bytes to read, from `receive`. A peer may be able to change them. */
	const struct path_ops *ops;
	struct host *host;
	struct source *source;
	struct counters *counters;
	size_t chunk;	   /* The most that may be reserved at once. */
	unsigned borrowed; /* Stable payloads that it has yet to read. */
	bool more_input;   /* `receive` has more at hand than it has shown. */
	bool past_caches;  /* Large payloads in the reserved room had better be written straight to memory. */
	bool reached;	   /* While connecting: the host has answered, if not yet the owner. */
	bool broken;	   /* Nothing more will be sent. `receive` says why, after the last bytes. */

	/* Moves are numbered in order, with gaps. A move is done once it is visible at the owner, or has failed. */
	uint64_t moves_posted, moves_done;
	uint64_t small_write_key; /* Of the last move's region, if write_small may follow it with no call between. */
	uint64_t operation_start; /* `moves_posted` when the current one began. Only its own pieces may share a move. */
	/* At the origin: a move or a signal has failed. Returns whether that cancels later signals. */
	bool (*move_failed)(struct channel *channel, uint64_t move, enum refusal refusal);
	/* How many have cancelled so far or, at the owner, did so before the bytes at `in` were sent. */
	uint32_t moves_lost;

	struct grant grant;
	struct hello hello; /* Set before the first `establish`, or before `adopt`. */
};

/* A region, as its handle names it. */
struct target {
	uint64_t key, address;
	uint32_t slot, rkey;
};

constexpr size_t PAST_CACHES_MIN = 2 * KIB;
constexpr size_t WHOLE_MOVE_MAX = 2 * KIB; /* `move` takes all or none of so many bytes. */

/* What a signal follows: moves of its own operation to its region, nothing, or requests that may not have run yet. */
enum signal_basis { BEHIND_DATA, BEHIND_NOTHING, BEHIND_REQUESTS };

enum { ARM_INPUT = 1, ARM_ROOM = 2 };

struct path_ops {
	enum path_id id;
	/* -ENODEV means that the host has no such thing, rather than that it failed. */
	int (*open)(struct host *host, struct path **path);
	/* After its channels and pins. */
	void (*close)(struct path *path);
	void (*describe)(struct path *path, struct text *text);

	/* Optional, on any thread: the host has these addresses now. It may set their `rdma`. */
	int (*readdress)(struct path *path, struct local_addresses *addresses);

	/* Starts on the way to an owner by the address with that index. -ENOENT: there is no such way. */
	int (*connect)(struct path *path, const struct contact *contact, unsigned way, struct source *source,
		       struct counters *counters, struct channel **channel);
	/* Goes on with that: 0 when connected, -EAGAIN or a fault. */
	int (*establish)(struct channel *channel);
	/* At the owner, once the channel has its source: lets the origin know. */
	int (*accept)(struct channel *channel);
	void (*disconnect)(struct channel *channel);

	/* Makes room for `need` contiguous bytes, perhaps by sending. False: not now. */
	bool (*reserve)(struct channel *channel, size_t need);
	/* Hands over what was written and moved. False: some is left, so call again. */
	bool (*send)(struct channel *channel);
	/* Optional, where it costs next to nothing: lets a polling reader see what was written, and keeps the room. */
	void (*publish)(struct channel *channel);
	/* Gets `need` contiguous bytes, which were reserved together if more than one. 0, -EAGAIN or a fault. */
	int (*receive)(struct channel *channel, size_t need);
	/* Optional, for large payloads: bypass the buffers and return a count. Receive only when `in` is empty. */
	size_t (*send_direct)(struct channel *channel, const char *bytes, size_t length, bool stable);
	ssize_t (*receive_direct)(struct channel *channel, char *bytes, size_t length);

	/* Optional, after `receive` has found nothing, if only input can bring work: sets the source's input word. */
	void (*note_idle)(struct channel *channel);
	/* Asks for an event at the source, or with 0 for none. Look for work once more afterwards. */
	void (*arm)(struct channel *channel, unsigned interest);
	/* Gives back idle buffers and checks on a silent host. `waiting`: an answer is due. */
	void (*maintain)(struct channel *channel, uint64_t now, bool waiting);
	/* Optional, after the last send: whether all that was sent would survive a disconnect. */
	bool (*drained)(struct channel *channel);
	/* Optional, while channels drain and the loop has stopped: does what they need of the path itself. */
	void (*linger)(struct path *path);

	/* Optional from here. Takes some of a contiguous put or get. Gives how much, or -EOPNOTSUPP: serve it. */
	ssize_t (*move)(struct channel *channel, const struct target *target, size_t offset, char *local, size_t length,
			bool get);
	/* A put of 1 to COPY_INLINE_MAX bytes, which the caller has counted in `moves_posted`. It reaps nothing. */
	void (*write_small)(struct channel *channel, const struct target *target, size_t offset, const char *source,
			    size_t length);
	/* Sees to it that `moves_done` catches up, after the next send. False: not now. */
	bool (*confirm)(struct channel *channel);
	/* Whether `signal` is worth trying for this region. If not, it may be the next time. */
	bool (*can_signal)(struct channel *channel, const struct target *target);
	/* Raises a signal as a move, behind all earlier ones. 1, 0 for not now, or -EOPNOTSUPP: serve it. */
	int (*signal)(struct channel *channel, const struct target *target, uint64_t add, enum signal_basis basis);
	/* Notes a region, so that moves use it in place, or memory that will hold some. NULL if out of memory. */
	struct pin *(*pin_open)(struct path *path, char *address, size_t length, struct pin *parent, bool is_region);
	/* Opens the target's region to peers, and fills in the address and rkey. False: it has to be served. */
	bool (*pin_expose)(struct path *path, struct pin *pin, struct slot *slot, struct target *target);
	/* Adds the signals that came as moves to its slot's. While that has waiters, later ones will wake them. */
	void (*pin_collect)(struct pin *pin);
	/* Afterwards no peer's move touches it. False: the NIC refused, and the pin is still the caller's. */
	bool (*pin_close)(struct path *path, struct pin *pin);
};

extern const struct path_ops shm_ops, verbs_ops, tcp_ops;

static inline size_t channel_room(const struct channel *channel)
{
	return (size_t)(channel->out_end - channel->out);
}

static inline size_t channel_input(const struct channel *channel)
{
	return (size_t)(channel->in_end - channel->in);
}

static inline bool channel_has_input(const struct channel *channel)
{
	return channel->in != channel->in_end || channel->more_input;
}

static inline int channel_gather(struct channel *channel, size_t need)
{
	return likely(channel_input(channel) >= need) ? 0 : channel->ops->receive(channel, need);
}

/*
 * On shm the reader has had the lines ahead, and stores would wait for them one by one. Its processor's own prefetcher
 * takes some back, so each is asked for twice.
 */
static inline void channel_prefetch(const struct channel *channel)
{
	prefetch_for_write((const void *)((uintptr_t)channel->out + 2 * CACHE_LINE));
	prefetch_for_write((const void *)((uintptr_t)channel->out + 8 * CACHE_LINE));
}

static inline bool channel_reserve(struct channel *channel, size_t need)
{
	return likely(channel_room(channel) >= need) || channel->ops->reserve(channel, need);
}

/* Packs rows into reserved room, at `to`. */
static always_inline_ void channel_pack(const struct channel *channel, char *to, const char *from, size_t stride,
					size_t width, size_t rows)
{
	if (width > COPY_INLINE_MAX && width * rows >= PAST_CACHES_MIN && channel->past_caches)
		pack_past_caches(to, from, stride, width, rows);
	else
		copy_rows(to, width, from, stride, width, rows);
}

/*
 * Both move some of a payload of any size, and return how much. With NULL they pad with zeros, or discard. Bytes that
 * are `stable` stay as they are until the next send or disconnect, and the channel may put off reading them.
 */
size_t channel_write(struct channel *channel, const char *bytes, size_t length, bool stable);
ssize_t channel_read(struct channel *channel, char *bytes, size_t length);

/* The fault for a peer that broke the format. */
int protocol_fault(const char *what);
