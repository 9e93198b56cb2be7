/* SPDX-License-Identifier: BSD-3-Clause */
/* The rings. The peer may be another user's, so nothing read from them is trusted. tests/model has their model. */
#include "path/listener.h"
#include "path/shm/shm.h"

#include <sys/mman.h>
#include <sys/socket.h>

/* A burst is published in batches. The first are small, so that the reader starts early. */
constexpr size_t BATCH_MIN = 2 * KIB;
constexpr size_t BATCH_RECORDS = 4;
/* The reader takes so much at a time, and asks for as much again ahead. */
constexpr size_t WINDOW = 2 * KIB;
constexpr size_t STREAM_WINDOW = SHM_RING_SIZE / 8; /* Longer copies are quicker, but keep the writer from that room. */

void shm_stream_open(struct shm_channel *shm, struct shm_rings *rings, bool owner)
{
	shm->rings = rings;
	shm->outbound = &rings->directions[owner];
	shm->inbound = &rings->directions[!owner];
	shm->ring = (struct ring){.bytes = rings->bytes[owner], .size = SHM_RING_SIZE};
	shm->inbound_bytes = rings->bytes[!owner];
}

static void ring_doorbell(struct shm_channel *shm, unsigned reason)
{
	_Atomic uint32_t *armed = &shm->inbound->writer_armed;
	atomic_thread_fence(memory_order_seq_cst); /* Pairs with the one in shm_arm: one side sees the other's store. */
	if (likely(!(load_relaxed(armed) & reason)) || !atomic_exchange(armed, 0))
		return;
	defer_cancellation();
	send(shm->fd, "", 1, MSG_NOSIGNAL);
}

static never_inline void drain_doorbell(struct shm_channel *shm)
{
	defer_cancellation();
	char rings[256];
	ssize_t got = 1;
	for (int tries = 0; tries < 4 && got > 0; tries++)
		got = recv(shm->fd, rings, sizeof(rings), 0);
	/* An honest peer rings once for each time that it is asked. */
	if (got > 0 || socket_fault(got) != -EAGAIN)
		shm->channel.broken = true;
}

static always_inline_ void answer_doorbell(struct shm_channel *shm)
{
	if (unlikely(source_take_signal(shm->channel.source)))
		drain_doorbell(shm);
}

static void write_echo(struct shm_channel *shm, size_t length)
{
	store_relaxed(&shm->outbound->echo_start, shm->ring.head);
	atomic_thread_fence(memory_order_release); /* Pairs with the fence in take_echo. */
	for (size_t i = 0; i * sizeof(uint64_t) < length; i++)
		store_relaxed(&shm->outbound->echo[i], wire_read(shm->unsent + i * sizeof(uint64_t)));
}

void shm_publish(struct channel *channel)
{
	struct shm_channel *shm = shm_of(channel);
	size_t length = (size_t)(shm->channel.out - shm->unsent);
	if (!length)
		return;
	if (length <= sizeof(shm->echo))
		write_echo(shm, length);
	shm->unsent = shm->channel.out;
	store_release(&shm->outbound->tail, shm->ring.head += length); /* Pairs with the load in shm_receive. */
	shm->doorbell_due = true;
	if (shm->on_trial)
		trial_note(&shm->trial, length);
}

static void ring_if_due(struct shm_channel *shm)
{
	if (shm->doorbell_due)
		ring_doorbell(shm, ARM_INPUT);
	shm->doorbell_due = false;
}

bool shm_send(struct channel *channel)
{
	struct shm_channel *shm = shm_of(channel);
	shm_publish(channel);
	ring_if_due(shm);
	shm->batch = 0;
	channel->out_end = channel->out + MIN(channel_room(channel), BATCH_MIN); /* The next burst starts small too. */
	return true;
}

static bool claim(struct shm_channel *shm, size_t need)
{
	uint64_t head = shm->ring.head;
	size_t room = ring_claim(&shm->ring, need);
	if (!room)
		return false;
	if (shm->ring.head / SHM_RING_SIZE != shm->lap)
		store_relaxed(&shm->outbound->lap_end, head); /* The next tail releases it. */
	shm->lap = shm->ring.head / SHM_RING_SIZE;
	shm->on_trial = need >= PAST_CACHES_MIN;
	shm->channel.past_caches = shm->on_trial && shm->trial.uncached;
	shm->batch = MIN(MAX(MAX(2 * shm->batch, BATCH_MIN), BATCH_RECORDS * need), SHM_CHUNK);
	shm->channel.out = shm->unsent = ring_at(&shm->ring, shm->ring.head);
	shm->channel.out_end = shm->unsent + MIN(room, MAX(need + RECORD_OVERHEAD, shm->batch));
	return true;
}

static void learn_freed(struct shm_channel *shm)
{
	shm->ring.freed = load_acquire(&shm->outbound->freed); /* Pairs with tell_freed. */
}

bool shm_reserve(struct channel *channel, size_t need)
{
	struct shm_channel *shm = shm_of(channel);
	shm_publish(channel);
	/* A sleeper that this misses is caught by the fence of the send that ends the burst. */
	if (load_relaxed(&shm->inbound->writer_armed))
		ring_if_due(shm);
	if (claim(shm, need))
		return true;
	learn_freed(shm);
	if (claim(shm, need))
		return true;
	ring_if_due(shm);
	answer_doorbell(shm);
	return false;
}

static void tell_freed(struct shm_channel *shm, uint64_t read)
{
	store_release(&shm->inbound->freed, shm->freed_told = read); /* Pairs with learn_freed. */
	ring_doorbell(shm, ARM_ROOM);
}

static const char *inbound_at(const struct shm_channel *shm, uint64_t position)
{
	return shm->inbound_bytes + position % SHM_RING_SIZE;
}

/* False: the echo is of other bytes than those from `read` to the tail, or the writer has begun to replace it. */
static bool take_echo(struct shm_channel *shm, uint64_t read)
{
	for (size_t i = 0; i < ECHO_WORDS; i++)
		shm->echo[i] = load_relaxed(&shm->inbound->echo[i]);
	atomic_thread_fence(memory_order_acquire); /* Pairs with the fence in write_echo. */
	if (load_relaxed(&shm->inbound->echo_start) != read)
		return false;
	shm->channel.in = (const char *)shm->echo;
	shm->channel.in_end = shm->channel.in + (shm->tail - read);
	shm->window_end = shm->tail;
	shm->channel.more_input = false;
	return true;
}

int shm_receive(struct channel *channel, size_t need)
{
	struct shm_channel *shm = shm_of(channel);
	uint64_t read = shm->window_end - channel_input(channel);
	if (unlikely(read - shm->freed_told >= SHM_RING_SIZE / 8))
		tell_freed(shm, read);
	if (read == shm->tail) {
		answer_doorbell(shm);
		if (!shm->echoed)
			prefetch_record(inbound_at(shm, read));
		shm->tail = load_acquire(&shm->inbound->tail); /* Pairs with the store in shm_publish. */
		if (likely(read == shm->tail))
			return channel->broken ? fault(ECONNRESET, "its process has ended, or closed the connection")
					       : -EAGAIN;
		size_t length = shm->tail - read;
		if ((shm->echoed = length <= sizeof(shm->echo)) && length >= need && take_echo(shm, read))
			return 0;
	}
	uint64_t end = shm->tail, next_lap = align_down(read, SHM_RING_SIZE) + SHM_RING_SIZE;
	if (unlikely(end > next_lap) && (end = load_relaxed(&shm->inbound->lap_end)) == read) {
		read = next_lap;
		end = shm->tail;
	}
	if (unlikely(shm->tail - read > SHM_RING_SIZE || end > shm->tail || end - read < need ||
		     end - read > SHM_RING_SIZE - read % SHM_RING_SIZE))
		return protocol_fault("a damaged ring");
	size_t window = MIN(end - read, need > 1 ? MAX(need, WINDOW) : STREAM_WINDOW);
	uint64_t line = MAX(shm->prefetched, align_down(read, CACHE_LINE));
	for (uint64_t ahead = MIN(end, read + 2 * WINDOW); line < ahead; line += CACHE_LINE)
		__builtin_prefetch(inbound_at(shm, line));
	shm->prefetched = line;
	channel->in = inbound_at(shm, read);
	channel->in_end = channel->in + window;
	shm->window_end = read + window;
	channel->more_input = shm->window_end != shm->tail;
	return 0;
}

void shm_note_idle(struct channel *channel)
{
	struct shm_channel *shm = shm_of(channel);
	struct source *source = channel->source;
	store_relaxed(&source->idle_value, shm->tail);
	store_relaxed(&source->next_input, inbound_at(shm, shm->tail));
	store_release(&source->input_word, &shm->inbound->tail); /* Pairs with the load in source_is_idle. */
}

void shm_arm(struct channel *channel, unsigned interest)
{
	struct shm_channel *shm = shm_of(channel);
	if (shm->awaits_welcome)
		return;
	uint64_t read = shm->window_end - channel_input(channel);
	if (interest && read != shm->freed_told)
		tell_freed(shm, read); /* So that the writer can give the pages back. */
	answer_doorbell(shm);	       /* Left for later, this could swallow the one that is asked for next. */
	store_relaxed(&shm->outbound->writer_armed, interest);
	atomic_thread_fence(memory_order_seq_cst); /* Pairs with the one in ring_doorbell. */
}

void shm_maintain(struct channel *channel, uint64_t, bool)
{
	struct shm_channel *shm = shm_of(channel);
	uint64_t head = shm->ring.head;
	learn_freed(shm);
	if (head == shm->maintained_head && head != shm->trimmed_head && channel->out == shm->unsent &&
	    shm->ring.freed == load_relaxed(&shm->outbound->tail)) {
		madvise(shm->ring.bytes, SHM_RING_SIZE, MADV_REMOVE);
		shm->trimmed_head = head;
	}
	shm->maintained_head = head;
}
