/* SPDX-License-Identifier: BSD-3-Clause */
/* The executor: checks each request against its region, runs it, and replies. It never waits, and trusts nothing. */
#include "memory/pages.h"
#include "owner/owner.h"

/* One call's share of the loop's lock. A request counts as at least REQUEST_COST bytes. */
#define BUDGET ((ssize_t)MIB)
#define REQUEST_COST 128
#define UNANSWERED_MAX (1U << 20) /* Keeps the low half of a request's number unambiguous. */

/* A request, out of the peer's reach but for its data. */
struct record {
	struct request request;
	struct request_rows shape;
	uint64_t signal_add;
	const char *notice, *data;
	size_t size;
};

/* Afterwards, release waits for this call of session_serve to end. */
static inline struct slot *hold_slot(struct slots *slots, const struct request *request)
{
	struct slot *slot = slots_find(slots, request->slot);
	if (unlikely(!slot))
		return NULL;
	if (load_relaxed(&slots->serving) != slot)
		atomic_store(&slots->serving, slot); /* Pairs with the load in p2prma_region_release. */
	return request->key && atomic_load(&slot->key) == request->key ? slot : NULL;
}

/* Checked at the first write, since at registration it would cost every region a system call. */
static never_inline bool confirm_writable(struct owner *owner, struct slot *slot)
{
	if (!pages_are_writable(owner->maps, slot->address, slot->length))
		return false;
	atomic_fetch_or_explicit(&slot->flags, SLOT_WRITABLE, memory_order_relaxed);
	return true;
}

static inline enum refusal admit(struct owner *owner, struct slot *slot, const struct request *request, size_t extent,
				 bool takes_gpu)
{
	if (unlikely(!slot))
		return REFUSED_STALE;
	if (unlikely(!range_fits(request->offset, extent, slot->length)))
		return REFUSED_RANGE;
	unsigned needed = extent ? action_rights(request->action, request->flags & REQUEST_FETCH) : 0;
	unsigned flags = takes_gpu ? rights_reveal(load_relaxed(&slot->flags)) : load_relaxed(&slot->flags);
	if (unlikely(needed & ~flags))
		return REFUSED_RIGHTS;
	if (unlikely((needed & P2PRMA_WRITE) && !(flags & SLOT_WRITABLE)) && !confirm_writable(owner, slot))
		return REFUSED_READ_ONLY;
	return ACCEPTED;
}

static inline bool reserve(struct session *session, size_t size)
{
	if (likely(channel_reserve(session->channel, size)))
		return true;
	session->blocked = true;
	return false;
}

static inline void reply(struct session *session, enum reply_kind kind, size_t value)
{
	reply_write(session->channel->out, kind, value, session->next);
	session->channel->out += sizeof(struct reply);
}

static bool is_skipped(const struct session *session, const struct request *request)
{
	return (request->flags & REQUEST_CONTINUES) && session->last_failed;
}

/* Needs room for a reply. */
static inline void finish(struct session *session, const struct request *request, enum refusal refusal)
{
	if (unlikely(refusal) && !is_skipped(session, request)) {
		reply(session, REPLY_FAILED, refusal);
		if (!(request->flags & REQUEST_COOKIE))
			session->failed_before = session->next + 1;
	}
	session->last_failed = refusal;
	session->next++;
}

static inline int gather(struct channel *channel, size_t size)
{
	return likely(channel_input(channel) >= size) ? 0 : channel->ops->receive(channel, size);
}

static inline bool wants_data(const struct request *request)
{
	return !action_has_source(request->action) || (request->flags & REQUEST_FETCH);
}

static inline void take(void *to, const char **from, size_t size)
{
	memcpy(to, *from, size);
	*from += size;
	atomic_signal_fence(memory_order_seq_cst); /* Has no partner: it keeps the compiler from reading them again. */
}

/* False if they make no sense, or exceed the limit. */
static inline bool count_bytes(size_t width, size_t rows, size_t limit, size_t *bytes)
{
	return rows && !__builtin_mul_overflow(width, rows, bytes) && *bytes <= limit && (*bytes || rows == 1);
}

/* Reads what follows the header, but consumes nothing. */
static inline int decode(struct channel *channel, size_t header_size, struct record *record)
{
	const struct request *request = &record->request;
	size_t head = header_size + request_extras_size(request), bytes;
	int status = gather(channel, head);
	if (status)
		return status;
	const char *at = channel->in + header_size;
	record->shape = (struct request_rows){.rows = 1};
	record->signal_add = 0;
	if (request->flags & REQUEST_ROWS)
		take(&record->shape, &at, sizeof(record->shape));
	if (request->flags & REQUEST_SIGNAL)
		take(&record->signal_add, &at, sizeof(record->signal_add));
	size_t notice_at = (size_t)(at - channel->in);
	if (!count_bytes(request->width, record->shape.rows, piece_limit(channel->chunk, request->action), &bytes))
		return protocol_fault("an overlong request");
	record->size = head + bytes * action_operands(request->action);
	status = gather(channel, record->size);
	record->notice = channel->in + notice_at;
	record->data = channel->in + head;
	return status;
}

/* A signal or notice would vouch for an earlier request, whose failure the origin's user has yet to hear of. */
static inline bool cancels_signals(const struct session *session)
{
	return session->failed_before > session->forgiven_before ||
	       session->channel->moves_lost != session->forgiven_moves;
}

static inline enum refusal judge(struct session *session, const struct record *record, struct slot *slot)
{
	const struct request *request = &record->request;
	size_t extent;
	if (is_skipped(session, request))
		return REFUSED_CANCELED;
	if (!rows_extent(request->width, record->shape.rows, record->shape.stride, &extent))
		return REFUSED_RANGE;
	enum refusal refusal = admit(session->owner, slot, request, extent, false);
	if (refusal)
		return refusal;
	if (action_is_atomic(request->action) &&
	    (((uintptr_t)slot->address + request->offset) | request->width | record->shape.stride) %
		    type_size(request->type))
		return REFUSED_ALIGNMENT;
	if ((request->flags & (REQUEST_SIGNAL | REQUEST_NOTICE)) && cancels_signals(session))
		return REFUSED_CANCELED;
	return ACCEPTED;
}

static inline void run(struct session *session, const struct record *record, char *target)
{
	const struct request *request = &record->request;
	size_t bytes = request->width * record->shape.rows;
	struct tile tile = {
		.action = request->action,
		.type = request->type,
		.width = request->width,
		.rows = record->shape.rows,
		.local = (char *)record->data,
		.local_stride = request->width,
		.remote_stride = record->shape.stride,
		.expected = record->data + bytes,
	};
	if (wants_data(request))
		reply(session, REPLY_DATA, bytes);
	if (request->action == P2PRMA_GET) {
		channel_append_rows(session->channel, target, tile.remote_stride, tile.width, tile.rows);
		return;
	}
	if (wants_data(request)) {
		tile.previous = session->channel->out;
		session->channel->out += bytes;
	}
	tile_apply(&tile, target);
}

static int serve_record(struct session *session, const struct request *request, size_t header_size)
{
	struct channel *channel = session->channel;
	struct record record = {.request = *request};
	int status = decode(channel, header_size, &record);
	if (status)
		return status;
	size_t bytes = request->width * record.shape.rows;
	if (!reserve(session, 2 * sizeof(struct reply) + (wants_data(request) ? bytes : 0)))
		return -EAGAIN;
	if ((request->flags & REQUEST_NOTICE) && ++session->credits_taken > P2PRMA_INBOX_DEPTH)
		return protocol_fault("a notice without credit");

	struct slot *slot = hold_slot(&session->owner->slots, request);
	enum refusal refusal = judge(session, &record, slot);
	if (likely(!refusal && bytes))
		run(session, &record, slot->address + request->offset);
	if (!refusal && (request->flags & REQUEST_SIGNAL))
		loop_note_wake(&channel->host->loop, slot_signal(slot, record.signal_add));
	if (!refusal && (request->flags & REQUEST_NOTICE) &&
	    !inbox_deliver(session, record.notice, request->notice_last + 1U))
		refusal = REFUSED_MEMORY;
	session->answer_due |= wants_data(request);
	finish(session, request, refusal);
	channel->in += record.size;
	return (int)bytes + REQUEST_COST;
}

/* Takes the status of a call on the stream's stage. */
static enum refusal gpu_refusal(struct session *session, int status)
{
	if (status)
		host_log(session->owner->host, LOG_WARN, "a peer's transfer has failed: %s", last_cause());
	return !status ? ACCEPTED : status == -ENOMEM ? REFUSED_MEMORY : REFUSED_GPU;
}

/* Streams alone reach GPU memory. */
static enum refusal admit_stream(struct session *session, const struct request *request, struct request_rows shape)
{
	struct slot *slot = hold_slot(&session->owner->slots, request);
	size_t extent;
	if (is_skipped(session, request))
		return REFUSED_CANCELED;
	if (!rows_extent(request->width, shape.rows, shape.stride, &extent))
		return REFUSED_RANGE;
	enum refusal refusal = admit(session->owner, slot, request, extent, true);
	if (refusal || !extent)
		return refusal;
	session->stream.tile = (struct tile){
		.action = request->action == P2PRMA_GET ? P2PRMA_PUT : P2PRMA_GET,
		.width = request->width,
		.rows = shape.rows,
		.local = slot->address + request->offset,
		.local_stride = shape.stride,
		.gpu = slot->gpu,
	};
	return slot->gpu ? gpu_refusal(session, stage_open(&session->stream.tile, &session->stream.stage)) : ACCEPTED;
}

static never_inline int begin_stream(struct session *session, const struct request *request)
{
	struct channel *channel = session->channel;
	struct request_rows shape = {.rows = 1};
	size_t head = sizeof(*request) + request_extras_size(request), bytes;
	if (action_is_atomic(request->action) ||
	    (request->flags & ~(REQUEST_STREAM | REQUEST_ROWS | REQUEST_CONTINUES | REQUEST_COOKIE)))
		return protocol_fault("an impossible stream");
	int status = gather(channel, head);
	if (status)
		return status;
	if (request->flags & REQUEST_ROWS)
		take(&shape, &(const char *){channel->in + sizeof(*request)}, sizeof(shape));
	if (!count_bytes(request->width, shape.rows, STREAM_MAX, &bytes))
		return protocol_fault("an impossible stream");
	if (!reserve(session, sizeof(struct reply)))
		return -EAGAIN;
	channel->in += head;
	enum refusal refusal = admit_stream(session, request, shape);
	bool get = request->action == P2PRMA_GET;
	session->stream.running = true;
	session->stream.request = *request;
	session->stream.request.width = bytes;
	session->stream.refusal = refusal;
	session->stream.done = get && refusal ? bytes : 0;
	if (get && !refusal)
		reply(session, REPLY_DATA, bytes);
	return REQUEST_COST;
}

/* Where the stream's next bytes are in the region, and how many. NULL once it has been refused. */
static char *stream_window(struct session *session, size_t *length)
{
	if (session->stream.refusal)
		return NULL;
	bool held = hold_slot(&session->owner->slots, &session->stream.request);
	char *bytes =
		held ? tile_window(&session->stream.tile, session->stream.stage, session->stream.done, length) : NULL;
	if (!bytes)
		session->stream.refusal =
			gpu_refusal(session, stage_close(&session->stream.stage, false)) ?: REFUSED_STALE;
	return bytes;
}

/* The key is checked for each chunk. After a release the rest is discarded or padded, and the status comes last. */
static never_inline int continue_stream(struct session *session)
{
	const struct request *request = &session->stream.request;
	size_t left = request->width - session->stream.done;
	if (!left) {
		if (!reserve(session, sizeof(struct reply)))
			return -EAGAIN;
		finish(session, request, session->stream.refusal);
		session->answer_due |= request->action == P2PRMA_GET;
		session->stream.running = false;
		return REQUEST_COST;
	}
	char *bytes = stream_window(session, &left);
	ssize_t moved = request->action == P2PRMA_GET
				? (ssize_t)channel_write(session->channel, bytes, left, !session->stream.stage)
				: channel_read(session->channel, bytes, left);
	session->blocked = !moved;
	if (moved <= 0)
		return moved ? (int)moved : -EAGAIN;
	session->stream.done += (size_t)moved;
	/* While the slot is held, and before any signal or reply can follow. */
	if (session->stream.stage && session->stream.done == request->width)
		session->stream.refusal = gpu_refusal(session, stage_close(&session->stream.stage, true));
	return (int)moved;
}

static int serve_request(struct session *session, struct request request)
{
	struct channel *channel = session->channel;
	if (request.action == ACTION_FORGIVE) {
		session->forgiven_before = request.offset;
		session->forgiven_moves = (uint32_t)request.width;
		channel->in += sizeof(request);
		return REQUEST_COST;
	}
	if (action_objection(request.action, request.type) || (request.flags & ~REQUEST_FLAGS) ||
	    (request.action == P2PRMA_PUT && (request.flags & REQUEST_FETCH)))
		return protocol_fault("an unknown request");
	return request.flags & REQUEST_STREAM ? begin_stream(session, &request)
					      : serve_record(session, &request, sizeof(request));
}

static bool is_short(unsigned action)
{
	return action >= ACTION_SHORT_PUT && action <= ACTION_SHORT_FETCH_ADD;
}

/* Returns the cost of what it did, which is above 0; -EAGAIN; or a fault. */
static int serve_next(struct session *session)
{
	struct channel *channel = session->channel;
	int status;
	unsigned action = (uint8_t)*channel->in;
	if (action == ACTION_SYNC) {
		channel->in++;
		session->answer_due = true;
		return REQUEST_COST;
	}
	size_t size = is_short(action) ? sizeof(wire_word) : action == ACTION_AIM ? AIM_SIZE : sizeof(struct request);
	status = gather(channel, size);
	if (status)
		return status;
	if (size == sizeof(struct request))
		return serve_request(session, request_read(channel->in));
	const volatile wire_word *words = (const wire_word *)channel->in;
	uint64_t word = words[0];
	if (action == ACTION_AIM) {
		session->aim = (struct request){.slot = (uint32_t)(word >> 32), .key = words[1]};
		channel->in += size;
		return REQUEST_COST;
	}
	static const struct request in_full[] = {
		{.action = P2PRMA_PUT},
		{.action = P2PRMA_GET},
		{.action = P2PRMA_PUT, .flags = REQUEST_SIGNAL},
		{.action = P2PRMA_ADD, .type = P2PRMA_U64, .flags = REQUEST_FETCH},
	};
	struct request request = in_full[action - ACTION_SHORT_PUT];
	request.slot = session->aim.slot;
	request.key = session->aim.key;
	request.offset = short_offset(word);
	request.width = short_width(word);
	return serve_record(session, &request, size);
}

/* So that a get at the front need not be left to serve_next. */
static void make_room_for_short(struct channel *channel)
{
	uint64_t word = channel_input(channel) >= sizeof(word) ? *(const volatile wire_word *)channel->in : 0;
	if ((uint8_t)word == ACTION_SHORT_GET && short_width(word) <= piece_limit(channel->chunk, P2PRMA_GET))
		channel_reserve(channel, 2 * sizeof(struct reply) + short_width(word));
}

/*
 * Runs the short requests at the front, and returns their cost. The first that is cut off, lacks room for its
 * reply or might be refused is left to serve_next.
 */
static int serve_short(struct session *session)
{
	struct channel *channel = session->channel;
	const char *in = channel->in, *in_end = channel->in_end;
	struct slot *slot = is_short((uint8_t)*in) ? hold_slot(&session->owner->slots, &session->aim) : NULL;
	if (!slot)
		return 0;
	make_room_for_short(channel);
	char *out = channel->out, *out_end = channel->out_end, *address = slot->address;
	unsigned flags = load_relaxed(&slot->flags);
	size_t readable = flags & P2PRMA_READ ? slot->length : 0;
	size_t writable = (flags & P2PRMA_WRITE) && (flags & SLOT_WRITABLE) ? slot->length : 0;
	uint64_t next = session->next;
	for (; (size_t)(in_end - in) >= sizeof(wire_word); next++) {
		uint64_t word = *(const volatile wire_word *)in;
		const char *data = in + sizeof(word);
		size_t width = short_width(word), offset = short_offset(word), left = (size_t)(in_end - data);
		uint8_t action = (uint8_t)word;
		if (action == ACTION_SHORT_PUT && likely(offset + width <= writable) && likely(left >= width)) {
			copy_bytes(address + offset, data, width);
			in = data + width;
		} else if (action == ACTION_SHORT_GET && likely(offset + width <= readable) &&
			   likely((size_t)(out_end - out) >= sizeof(struct reply) + width)) {
			reply_write(out, REPLY_DATA, width, next);
			channel_pack(channel, out + sizeof(struct reply), address + offset, 0, width, 1);
			out += sizeof(struct reply) + width;
			in = data;
		} else if (action == ACTION_SHORT_SIGNAL && offset + width <= writable &&
			   left >= sizeof(word) + width && !cancels_signals(session)) {
			copy_for_signal(address + offset, data + sizeof(word), width);
			loop_note_wake(&channel->host->loop, slot_signal(slot, *(const wire_word *)data));
			in = data + sizeof(word) + width;
		} else if (action == ACTION_SHORT_FETCH_ADD && offset + width <= MIN(readable, writable) &&
			   width == sizeof(word) && left >= width && !((uintptr_t)(address + offset) % width) &&
			   (size_t)(out_end - out) >= sizeof(struct reply) + width) {
			reply_write(out, REPLY_DATA, width, next);
			*(wire_word *)(out + sizeof(struct reply)) =
				atomic_fetch_add((_Atomic uint64_t *)(address + offset), *(const wire_word *)data);
			out += sizeof(struct reply) + width;
			in = data + width;
		} else {
			break;
		}
	}
	int served = (int)(next - session->next);
	session->answer_due |= out != channel->out;
	session->last_failed &= !served;
	session->next = next;
	channel->in = in;
	channel->out = out;
	return served * REQUEST_COST;
}

/* The channel must read what it has borrowed before a request can change that, announce it, or let go of its slot. */
static void recall_payloads(struct session *session)
{
	struct channel *channel = session->channel;
	struct request next = channel_input(channel) >= sizeof(next) ? request_read(channel->in) : (struct request){0};
	if (next.action != P2PRMA_GET || !(next.flags & REQUEST_STREAM) || next.slot != session->stream.request.slot)
		channel->ops->send(channel);
}

static int serve_input(struct session *session)
{
	if (unlikely(session->channel->borrowed))
		recall_payloads(session);
	return gather(session->channel, 1) ?: serve_short(session) ?: serve_next(session);
}

static bool streams_out(const struct session *session)
{
	return session->stream.running && session->stream.request.action == P2PRMA_GET;
}

static void answer(struct session *session)
{
	bool done_due = session->answer_due || session->next - session->told >= UNANSWERED_MAX;
	if ((done_due || session_owes_credit(session)) && !streams_out(session) &&
	    reserve(session, 2 * sizeof(struct reply))) {
		if (session->credits_taken != session->letters)
			reply(session, REPLY_CREDIT, session->credits_taken - session->letters);
		reply(session, REPLY_DONE, 0);
		session->credits_taken = session->letters;
		session->told = session->next;
		session->answer_due = false;
	}
	session->blocked |= !session->channel->ops->send(session->channel);
}

int session_serve(struct session *session)
{
	struct channel *channel = session->channel;
	uint64_t first = session->next;
	ssize_t budget = BUDGET;
	int status = 0;
	session->blocked = false;
	/* It answers what has arrived before it looks for more. */
	while (!session->closing || streams_out(session)) {
		status = unlikely(session->stream.running) ? continue_stream(session) : serve_input(session);
		if (status < 0 || (budget -= status) <= 0 || (!channel_input(channel) && !session->stream.running))
			break;
	}
	bool worked = budget != BUDGET;
	if (worked)
		count_event(&session->owner->counters, REQUESTS_SERVED, session->next - first);
	bool faulty = status < 0 && status != -EAGAIN;
	if (!faulty)
		answer(session); /* Under the hazard, as it may read borrowed payloads. */
	if (load_relaxed(&session->owner->slots.serving))
		store_release(&session->owner->slots.serving, NULL); /* Pairs with p2prma_region_release. */
	if (faulty)
		return status;
	if (session->blocked && channel->broken)
		return fault(ECONNRESET, "it left without reading its replies");
	return worked;
}
