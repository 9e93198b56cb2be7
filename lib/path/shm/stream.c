/* SPDX-License-Identifier: BSD-3-Clause */
/* The rings. The peer may be another user's, so nothing read from them is trusted. */
#include "path/listener.h"
#include "path/shm/shm.h"

#include <sys/mman.h>
#include <sys/socket.h>

/* Records go in batches. The first are small, so that the reader starts early; each full one doubles the next. */
#define BATCH_MIN (3 * KIB / 2)
#define PREFETCHED_MAX (8 * KIB)
#define EXPECTED_MAX 320
/* Prefetchers stop at a page's end, so the reader's does not take the lines that the writer is about to fill. */
#define SEGMENT_ALIGNMENT (4 * KIB)
#define TAKE_AHEAD_MAX (32 * KIB)
#define TAKE_MIN KIB
#define TAKE_BATCH_MIN (6 * KIB) /* Amid a burst, a shorter clearing takes longer than it saves. */

#define CROSSINGS_TIMED_EVERY 32

/* In nanoseconds. */
#define CROSSING_MAX 400
#define MAILBOX_PAUSE_STEP 2
#define POLL_TIME 100 /* Coming back to look takes up to this long. */

void shm_stream_open(struct shm_channel *shm, struct shm_rings *rings, bool owner)
{
	shm->rings = rings;
	shm->owner = owner;
	shm->has_mailbox = !owner;
	shm->crossing = CROSSING_MAX;
	shm->outbound = &rings->directions[owner];
	shm->inbound = &rings->directions[!owner];
	shm->bulk = (struct ring){.bytes = rings->bulk[owner], .size = SHM_BULK_SIZE};
	shm->inbound_bulk = rings->bulk[!owner];
}

static void ring_doorbell(struct shm_channel *shm, unsigned reason)
{
	_Atomic uint32_t *armed = &shm->inbound->writer_armed;
	atomic_thread_fence(memory_order_seq_cst); /* Pairs with the one in shm_arm: one side sees the other's store. */
	if (unlikely(load_relaxed(armed) & reason) && atomic_exchange(armed, 0))
		send(shm->fd, "", 1, MSG_NOSIGNAL);
}

static void answer_doorbell(struct shm_channel *shm)
{
	if (likely(!source_take_signal(shm->channel.source)))
		return;
	char rings[256];
	ssize_t got = 1;
	for (int tries = 0; tries < 4 && got > 0; tries++)
		got = recv(shm->fd, rings, sizeof(rings), 0);
	/* An honest peer rings once for each time that it is asked. */
	if (got > 0 || socket_fault(got) != -EAGAIN)
		shm->channel.broken = true;
}

/* In the mailbox, the lowest bit tells one end's numbers from the other's. */
static uint32_t mailbox_number(const struct shm_channel *shm, uint32_t number, bool mine)
{
	return number << 1 | (mine != shm->owner);
}

static void publish(struct shm_channel *shm)
{
	struct channel *channel = &shm->channel;
	size_t length = (size_t)(channel->out - shm->unsent);
	if (!length)
		return;
	struct cell *cell = &shm->outbound->cells[shm->cells_sent++ % SHM_CELLS];
	uint32_t number = shm->cells_sent;
	/* The answer to a long request would come after the mailbox's pause. */
	if (shm->has_mailbox && (length < BATCH_MIN || shm->owner)) {
		cell = &shm->rings->mailbox;
		number = mailbox_number(shm, number, true);
		shm->has_mailbox = false;
		shm->mailbox_written = true;
	}
	if (length > sizeof(cell->bytes)) {
		cell->bulk_end = shm->bulk.head + length;
		shm->bulk.head = align_up(shm->bulk.head + length, SEGMENT_ALIGNMENT);
		shm->burst = align_up(shm->burst, SEGMENT_ALIGNMENT) + length;
	} else {
		memcpy(cell->bytes, shm->unsent, sizeof(cell->bytes));
	}
	cell->length = (uint32_t)length;
	store_release(&cell->number, number); /* Pairs with the loads in next_cell. */
	shm->doorbell_due = true;
	shm->last_batch = shm->batching ? length : 0;
	if (shm->on_trial)
		trial_note(&shm->trial, length);
	/* What fitted its cell has left the claim unused, so the next round trip need not make another. */
	if (length <= sizeof(cell->bytes) && !shm->on_trial && shm->cells_sent - shm->cells_freed < SHM_CELLS)
		channel->out = shm->unsent;
	else
		channel->out = channel->out_end = shm->unsent = NULL;
}

bool shm_send(struct channel *channel)
{
	struct shm_channel *shm = shm_of(channel);
	publish(shm);
	if (shm->doorbell_due) {
		shm->doorbell_due = false;
		ring_doorbell(shm, ARM_INPUT);
	}
	return true;
}

/* The reader still has the lines from the last lap, and plain stores would wait for them almost one by one. */
static void take_lines(struct shm_channel *shm, size_t size)
{
	uint64_t start = MAX(shm->bulk.head, shm->taken_end), end = align_up(shm->bulk.head + size, CACHE_LINE);
	if (start >= end)
		return;
	take_by_clearing(ring_at(&shm->bulk, start), end - start);
	shm->taken_end = end;
}

static bool claim(struct shm_channel *shm, size_t need)
{
	/* A lone record that is not long is quickest through lines that were taken ahead. */
	shm->on_trial = need >= PAST_CACHES_MIN && (shm->burst || need > PREFETCHED_MAX);
	bool uncached = shm->on_trial && shm->trial.uncached;
	shm->batching = need <= PREFETCHED_MAX && !uncached;
	size_t batch = shm->batching && shm->burst ? MIN(2 * shm->last_batch, TAKE_AHEAD_MAX) : 0;
	size_t size = align_up(MAX(need, MAX(batch, BATCH_MIN)), CACHE_LINE);
	if (shm->cells_sent - shm->cells_freed >= SHM_CELLS || !ring_claim(&shm->bulk, size))
		return false;
	if (!shm->on_trial && (shm->burst ? size >= TAKE_BATCH_MIN : need >= TAKE_MIN))
		take_lines(shm, shm->burst ? size : need);
	shm->channel.out = shm->unsent = ring_at(&shm->bulk, shm->bulk.head);
	shm->channel.out_end = shm->unsent + size;
	shm->channel.past_caches = uncached;
	return true;
}

static void learn_freed(struct shm_channel *shm)
{
	/* Both pair with tell_read. */
	shm->cells_freed = load_acquire(&shm->outbound->cells_read);
	shm->bulk.freed = load_acquire(&shm->outbound->bulk_read);
}

bool shm_reserve(struct channel *channel, size_t need)
{
	struct shm_channel *shm = shm_of(channel);
	publish(shm);
	/* A sleeper that this misses is caught by the barrier of the send that ends the run. */
	if (load_relaxed(&shm->inbound->writer_armed))
		shm_send(channel);
	if (claim(shm, need))
		return true;
	shm_send(channel);
	answer_doorbell(shm);
	learn_freed(shm);
	return claim(shm, need);
}

static void tell_read(struct shm_channel *shm)
{
	shm->bulk_told = shm->bulk_read;
	shm->cells_told = shm->cells_read;
	store_release(&shm->inbound->bulk_read, shm->bulk_read);
	store_release(&shm->inbound->cells_read, shm->cells_read);
	ring_doorbell(shm, ARM_ROOM);
}

/* Short segments come in series. Asked for now, the next one's lines arrive with its cell instead of after it. */
static void fetch_expected(const struct shm_channel *shm)
{
	for (size_t at = 0; at < shm->expected; at += CACHE_LINE)
		__builtin_prefetch(shm->inbound_bulk + shm->bulk_read % SHM_BULK_SIZE + at);
}

/*
 * A look before the answer is written takes the line from its writer, which has to fetch it back. So the first look
 * waits for as long as has lately been enough three times in four, but for no longer than the line takes to cross.
 */
static void adjust_pause(struct shm_channel *shm, bool enough, uint64_t looked_at)
{
	if (enough && shm->cells_read % CROSSINGS_TIMED_EVERY == 0)
		shm->crossing = (3 * shm->crossing + MIN(clock_now() - looked_at, CROSSING_MAX)) / 4;
	shm->mailbox_pause = enough ? MAX(shm->mailbox_pause, MAILBOX_PAUSE_STEP) - MAILBOX_PAUSE_STEP
				    : MIN(shm->mailbox_pause + 3 * MAILBOX_PAUSE_STEP, shm->crossing);
}

static const struct cell *read_mailbox(struct shm_channel *shm, uint32_t number)
{
	const struct cell *mailbox = &shm->rings->mailbox;
	bool first_look = shm->mailbox_written;
	uint64_t now = first_look ? clock_now() : 0;
	if (first_look) {
		shm->first_look_at = shm->first_look_at ?: now + shm->mailbox_pause;
		if (now + POLL_TIME < shm->first_look_at && !shm->channel.broken)
			return NULL;
		while (now < shm->first_look_at)
			now = clock_now();
		shm->mailbox_written = false;
		shm->first_look_at = 0;
		fetch_expected(shm);
	}

	/* Pairs with the store in publish. */
	bool there = load_acquire(&mailbox->number) == mailbox_number(shm, number, false);
	if (first_look)
		adjust_pause(shm, there, now);
	shm->has_mailbox = there;
	return there ? memcpy(&shm->letter, mailbox, sizeof(*mailbox)) : NULL;
}

/* With nothing else to do, prepares for a burst like the last. */
static void take_lines_ahead(struct shm_channel *shm)
{
	if (likely(!shm->burst) || shm->channel.out != shm->unsent)
		return;
	size_t size = MIN(shm->burst, SHM_BULK_SIZE - shm->bulk.head % SHM_BULK_SIZE);
	shm->burst = 0;
	if (size > TAKE_AHEAD_MAX || shm->channel.past_caches)
		return;
	if (shm->bulk.head + size - shm->bulk.freed > SHM_BULK_SIZE)
		learn_freed(shm);
	if (shm->bulk.head + size - shm->bulk.freed <= SHM_BULK_SIZE)
		take_lines(shm, size);
}

static const struct cell *next_cell(struct shm_channel *shm)
{
	if (!shm->mailbox_written)
		fetch_expected(shm);
	uint32_t number = shm->cells_read + 1;
	const struct cell *cell = &shm->inbound->cells[shm->cells_read % SHM_CELLS];
	if (load_acquire(&cell->number) == number) /* Pairs with the store in publish. */
		return cell;
	cell = shm->has_mailbox ? NULL : read_mailbox(shm, number);
	if (!cell)
		take_lines_ahead(shm);
	return cell;
}

int shm_receive(struct channel *channel, size_t need)
{
	struct shm_channel *shm = shm_of(channel);
	answer_doorbell(shm);
	if (channel_input(channel))
		return channel_input(channel) >= need ? 0 : protocol_fault("half a record");
	if (shm->cells_read - shm->cells_told >= SHM_CELLS / 4 || shm->bulk_read - shm->bulk_told >= SHM_BULK_SIZE / 4)
		tell_read(shm);

	const volatile struct cell *cell = next_cell(shm);
	if (!cell)
		return channel->broken ? fault(ECONNRESET, "its process has ended, or closed the connection") : -EAGAIN;
	shm->cells_read++;
	size_t length = cell->length;
	const char *bytes = (const char *)cell->bytes;
	if (length > sizeof(cell->bytes)) {
		uint64_t end = cell->bulk_end;
		bytes = ring_segment(shm->inbound_bulk, SHM_BULK_SIZE, end, length);
		shm->bulk_read = align_up(end, SEGMENT_ALIGNMENT);
	}
	if (!bytes || length < need)
		return protocol_fault("a damaged cell");
	shm->expected = length > sizeof(cell->bytes) && MAX(length, shm->last_length) <= EXPECTED_MAX ? length : 0;
	shm->last_length = length;
	for (size_t ahead = CACHE_LINE; ahead < length && length <= PREFETCHED_MAX; ahead += CACHE_LINE)
		__builtin_prefetch(bytes + ahead);
	channel->in = bytes;
	channel->in_end = bytes + length;
	return 0;
}

void shm_arm(struct channel *channel, unsigned interest)
{
	struct shm_channel *shm = shm_of(channel);
	if (!shm->rings)
		return;
	if (interest && !channel_input(channel) && shm->bulk_read != shm->bulk_told)
		tell_read(shm); /* So that the writer can give the pages back. */
	shm->mailbox_written = false;
	shm->first_look_at = 0;
	store_relaxed(&shm->outbound->writer_armed, interest);
	atomic_thread_fence(memory_order_seq_cst); /* Pairs with the one in ring_doorbell. */
}

void shm_tend(struct channel *channel, uint64_t now, bool waiting)
{
	(void)now;
	(void)waiting;
	struct shm_channel *shm = shm_of(channel);
	uint64_t head = shm->bulk.head;
	if (head == shm->tended_head && head != shm->trimmed_head && channel->out == shm->unsent) {
		learn_freed(shm);
		if (shm->bulk.freed == head || shm->cells_freed == shm->cells_sent) {
			madvise(shm->bulk.bytes, SHM_BULK_SIZE, MADV_REMOVE);
			shm->trimmed_head = head;
		}
	}
	shm->tended_head = head;
}
