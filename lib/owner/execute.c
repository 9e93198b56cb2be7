/* SPDX-License-Identifier: BSD-3-Clause */
/* The executor: checks each request against its region, runs it, and replies. It never waits, and trusts nothing. */
#include "owner/session.h"

#include <stdlib.h>

constexpr int REQUEST_COST = 64; /* In bytes of a step's budget, beside its data. */
/* These leave a request plain: they matter only to its answer, or after a failure. */
constexpr uint8_t PLAIN_FLAGS = REQUEST_CONTINUES | REQUEST_COOKIE | REQUEST_ANSWER;
constexpr uint8_t CONTIGUOUS_FLAGS = PLAIN_FLAGS | REQUEST_REGION | REQUEST_SIGNAL;
constexpr uint64_t UNANSWERED_MAX = 1U << 20; /* Keeps the low half of a request's number unambiguous. */

/*
 * No reply may go before the notices of the requests that it covers can be seen, and no notice may be taken before the
 * channel has read what it borrowed. So this comes before anything that may send.
 */
static void deliver_notices(struct session *session)
{
	struct inbox *inbox = &session->owner->inbox;
	if (!session->sender->first)
		return;
	sender_begin_delivery(inbox, session->sender);
	if (session->channel->borrowed)
		session->channel->ops->send(session->channel);
	sender_end_delivery(inbox);
}

static bool send_replies(struct session *session)
{
	deliver_notices(session);
	return session->channel->ops->send(session->channel);
}

static always_inline_ bool reserve(struct session *session, size_t size)
{
	if (likely(channel_room(session->channel) >= size))
		return true;
	deliver_notices(session);
	session->blocked = !session->channel->ops->reserve(session->channel, size);
	return !session->blocked;
}

static always_inline_ void reply(struct session *session, enum reply_kind kind, size_t value)
{
	*(wire_word *)session->channel->out = reply_word(kind, value, session->next);
	session->channel->out += REPLY_SIZE;
}

static void forget_slot(struct session *session)
{
	session->slot = nullptr;
	memset(session->reach, 0, sizeof(session->reach));
}

/* The current region's slot, if it is still there. If `touches`, its release then waits for the end of this step. */
static struct slot *find_slot(struct session *session, bool touches)
{
	struct slots *slots = &session->owner->slots;
	struct slot *slot = slots_find(slots, session->region.slot);
	if (slot && touches)
		slots_hold(slots, &session->guard, slot);
	/* Pairs with slot_revoke. */
	if (!slot || !session->region.key || atomic_load(&slot->key) != session->region.key)
		return nullptr;
	session->slot = touches ? slot : nullptr;
	return slot;
}

/* Checked at the first write, since at registration it would cost every region a system call. */
static bool confirm_writable(const struct session *session, struct slot *slot)
{
	defer_cancellation();
	if (!pages_are_writable(session->owner->maps, slot->address, slot->length))
		return false;
	atomic_fetch_or_explicit(&slot->flags, SLOT_WRITABLE, memory_order_relaxed);
	return true;
}

static bool is_skipped(const struct session *session, struct request request)
{
	return (request.flags & REQUEST_CONTINUES) && session->last_failed;
}

static always_inline_ bool is_announcing(struct request request)
{
	return (request.flags & REQUEST_SIGNAL) || request_notice_length(request);
}

static always_inline_ enum refusal judge(struct session *session, struct request request, struct request_rows shape)
{
	size_t extent;
	if (unlikely(is_skipped(session, request)))
		return REFUSED_CANCELED;
	if (unlikely(!rows_extent(request.width, shape.rows, shape.stride, &extent)))
		return REFUSED_RANGE;
	unsigned needed = action_rights(request.action, request.flags & REQUEST_FETCH);
	if (!(request.flags & ~PLAIN_FLAGS) && !request.type_and_notice && extent &&
	    likely(range_fits(request.offset, extent, session->reach[needed])))
		return ACCEPTED;
	struct slot *slot = session->slot ?: find_slot(session, extent || (request.flags & REQUEST_SIGNAL));
	if (unlikely(!slot))
		return REFUSED_STALE;
	if (extent) {
		unsigned flags = load_relaxed(&slot->flags);
		if (unlikely(!range_fits(request.offset, extent, slot->length)))
			return REFUSED_RANGE;
		/* Streams alone reach GPU memory. */
		if (unlikely((needed & ~flags) || ((flags & SLOT_GPU) && !(request.flags & REQUEST_STREAM))))
			return REFUSED_RIGHTS;
		if ((needed & P2PRMA_WRITE) && unlikely(!(flags & SLOT_WRITABLE)) && !confirm_writable(session, slot))
			return REFUSED_READ_ONLY;
		if (action_is_atomic(request.action) &&
		    (((uintptr_t)slot->address + request.offset) | request.width | shape.stride) &
			    (type_size(request_type(request)) - 1))
			return REFUSED_ALIGNMENT;
		session->reach[needed] = flags & SLOT_GPU ? 0 : slot->length;
	}
	/* It would vouch for an earlier request, whose failure the origin's user has yet to hear of. */
	if (is_announcing(request) && unlikely(session->failed_before > session->reported_before ||
					       session->channel->moves_lost != session->reported_moves))
		return REFUSED_CANCELED;
	return ACCEPTED;
}

/* Before the request has any effect, but after its reply has been given room. Nobody sees it until the step's end. */
static always_inline_ enum refusal take_notice(struct session *session, struct request request, const char *notice,
					       enum refusal refusal)
{
	size_t length = request_notice_length(request);
	if (!length)
		return refusal;
	size_t started = session->notice_started, credits = notice_credits(started + length);
	session->notice_started = 0;
	session->sender->received += credits;
	char *place = refusal || (started && !session->notice_start)
			      ? nullptr
			      : sender_add(&session->owner->inbox, session->sender, started + length);
	if (!place)
		session->sender->passed += credits;
	else
		copy_bytes(unlikely(started) ? mempcpy(place, session->notice_start, started) : place, notice, length);
	return place ? ACCEPTED : refusal ?: REFUSED_MEMORY;
}

/* A refusal needs room for a reply. */
static always_inline_ void finish(struct session *session, struct request request, enum refusal refusal,
				  uint64_t signal_add)
{
	if (unlikely(refusal) && !is_skipped(session, request)) {
		reply(session, REPLY_FAILED, refusal);
		if (!(request.flags & REQUEST_COOKIE))
			session->failed_before = session->next + 1;
	}
	if (!refusal && (request.flags & REQUEST_SIGNAL))
		slot_signal(session->slot, signal_add);
	session->last_failed = refusal;
	session->next++;
	if (request_fetches(request) && !refusal && !(request.flags & REQUEST_STREAM))
		session->told = session->next;
	else if (request_fetches(request) || (request.flags & REQUEST_ANSWER))
		session->asked = session->next;
}

/* Gets tend to come in runs, as bare headers. Whatever else lies ahead only gives a needless prefetch. */
static void prefetch_next_gets(const struct session *session)
{
	const struct slot *slot = session->slot;
	const char *in = session->channel->in;
	if (channel_input(session->channel) < 4 * sizeof(struct request))
		return;
	struct request next = request_read(in), later = request_read(in + 3 * sizeof(struct request));
	if (later.offset < slot->length)
		__builtin_prefetch(slot->address + later.offset);
	if (range_fits(next.offset, next.width, slot->length))
		prefetch_start(slot->address + next.offset, next.width);
}

static always_inline_ void run(struct session *session, struct request request, struct request_rows shape,
			       const char *data)
{
	struct channel *channel = session->channel;
	size_t bytes = request.width * shape.rows;
	struct tile tile = {
		.action = request.action,
		.type = (uint8_t)request_type(request),
		.width = request.width,
		.rows = shape.rows,
		.local = (char *)data,
		.local_stride = request.width,
		.remote_stride = shape.stride,
		.expected = data + bytes,
	};
	if (request_fetches(request)) {
		reply(session, REPLY_DATA, bytes);
		tile.previous = channel->out;
		channel->out += bytes;
		channel_prefetch(channel);
	}
	if (!bytes)
		return;
	char *target = session->slot->address + request.offset;
	if (request.action == P2PRMA_GET && bytes > COPY_INLINE_MAX)
		prefetch_next_gets(session);
	if (request.action == P2PRMA_GET)
		channel_pack(channel, tile.previous, target, tile.remote_stride, tile.width, tile.rows);
	else
		tile_apply(&tile, target);
}

/* Takes the status of a call on the stream's stage. */
static enum refusal gpu_refusal(struct session *session, int status)
{
	if (status)
		host_log(session->owner->host, LOG_WARN, "a peer's transfer has failed: %s", last_cause());
	return !status ? ACCEPTED : status == -ENOMEM ? REFUSED_MEMORY : REFUSED_GPU;
}

static never_inline void begin_stream(struct session *session, struct request request, struct request_rows shape,
				      enum refusal refusal)
{
	bool get = request.action == P2PRMA_GET;
	if (!refusal) {
		session->stream.tile = (struct tile){
			.action = get ? P2PRMA_PUT : P2PRMA_GET,
			.width = request.width,
			.rows = shape.rows,
			.local = session->slot->address + request.offset,
			.local_stride = shape.stride,
			.gpu = session->slot->gpu,
		};
		if (session->slot->gpu)
			refusal = gpu_refusal(session, stage_open(&session->stream.tile, &session->stream.stage));
	}
	request.width *= (uint32_t)shape.rows;
	session->stream.running = true;
	session->stream.request = request;
	session->stream.refusal = refusal;
	session->stream.done = get && refusal ? request.width : 0;
	if (get && !refusal)
		reply(session, REPLY_STREAM, request.width);
}

/* Where the stream's next bytes are in the region, and how many. nullptr once it has been refused. */
static char *stream_window(struct session *session, size_t *length)
{
	if (session->stream.refusal)
		return nullptr;
	char *bytes = session->slot || find_slot(session, true)
			      ? tile_window(&session->stream.tile, session->stream.stage, session->stream.done, length)
			      : nullptr;
	if (!bytes)
		session->stream.refusal =
			gpu_refusal(session, stage_close(&session->stream.stage, false)) ?: REFUSED_STALE;
	return bytes;
}

static int end_stream(struct session *session)
{
	struct request request = session->stream.request;
	enum refusal refusal = session->stream.refusal;
	if ((request.flags & REQUEST_SIGNAL) && session->channel->borrowed)
		send_replies(session);
	if (!reserve(session, REPLY_SIZE))
		return -EAGAIN;
	if (!refusal && (request.flags & REQUEST_SIGNAL) && !session->slot && !find_slot(session, true))
		refusal = REFUSED_STALE;
	finish(session, request, take_notice(session, request, session->stream.notice, refusal),
	       session->stream.signal_add);
	session->stream.running = false;
	return REQUEST_COST;
}

/* The key is checked at each step. After a release the rest is discarded or padded, and the status comes last. */
static never_inline int continue_stream(struct session *session)
{
	size_t total = session->stream.request.width, left = total - session->stream.done;
	if (!left)
		return end_stream(session);
	char *bytes = stream_window(session, &left);
	bool get = session->stream.request.action == P2PRMA_GET;
	if (get)
		deliver_notices(session);
	left = MIN(left, STEP_BYTES);
	ssize_t moved = get ? (ssize_t)channel_write(session->channel, bytes, left, !session->stream.stage)
			    : channel_read(session->channel, bytes, left);
	session->blocked = !moved;
	if (moved <= 0)
		return moved ? (int)moved : -EAGAIN;
	session->stream.done += (size_t)moved;
	if (session->stream.done < total)
		return (int)moved;
	if (session->stream.stage) /* While the slot is held, and before any signal or reply can follow. */
		session->stream.refusal = gpu_refusal(session, stage_close(&session->stream.stage, true));
	end_stream(session);
	return (int)moved;
}

static always_inline_ bool is_sound(struct request request)
{
	if (request.flags & REQUEST_STREAM)
		return (request.action == P2PRMA_PUT || request.action == P2PRMA_GET) && request.width &&
		       !(request.flags & REQUEST_FETCH) && request_notice_length(request) <= NOTICE_UNIT;
	return !action_objection(request.action, request_type(request)) &&
	       !(request.action == P2PRMA_PUT && (request.flags & REQUEST_FETCH));
}

/* Returns its cost, which is above 0; -EAGAIN, with nothing consumed; or a fault. */
static always_inline_ int execute(struct session *session, struct request request)
{
	struct channel *channel = session->channel;
	size_t head = request_head_size(request), notice_length = request_notice_length(request), bytes;
	int status = likely(is_sound(request) && (!notice_length || head <= channel->chunk))
			     ? channel_gather(channel, head)
			     : protocol_fault("an unknown request");
	if (unlikely(status))
		return status;
	/* The channel must read what it has borrowed before a request can change or announce that, or a release end it.
	 */
	if (unlikely(channel->borrowed) && (request.action != P2PRMA_GET || (request.flags & REQUEST_SIGNAL)))
		send_replies(session);
	else if (unlikely(channel->borrowed) && (request.flags & REQUEST_REGION))
		slots_hold_all(session->guard, session->next);
	const char *at = channel->in + sizeof(request);
	struct request_rows shape = {.rows = 1};
	if (request.flags & REQUEST_REGION) {
		session->region = (struct request_region){wire_read(at), (uint32_t)(wire_read(at + 4) >> 32)};
		forget_slot(session);
		at += sizeof(session->region);
	}
	if (request.flags & REQUEST_ROWS) {
		shape = (struct request_rows){wire_read(at), wire_read(at + sizeof(shape.rows))};
		at += sizeof(shape);
	}
	uint64_t signal_add = request.flags & REQUEST_SIGNAL ? wire_read(at) : 0;
	bool streamed = request.flags & REQUEST_STREAM;
	if (unlikely(!shape.rows || ckd_mul(&bytes, request.width, shape.rows) || (!bytes && shape.rows > 1) ||
		     bytes > (streamed ? STREAM_MAX : piece_limit(channel->chunk, request.action))))
		return protocol_fault("an overlong request");
	size_t size = head + (streamed ? 0 : bytes * action_operands(request.action));
	size_t whole_notice = session->notice_started + notice_length;
	if (notice_length && unlikely(size > channel->chunk || whole_notice > P2PRMA_NOTICE_MAX ||
				      sender_lacks_credit(session->sender, whole_notice)))
		return protocol_fault("a notice that is overlong, or without credit");
	if (unlikely(status = channel_gather(channel, size)))
		return status;

	enum refusal refusal = judge(session, request, shape);
	bool fetches = request_fetches(request);
	if ((unlikely(refusal) || fetches || notice_length) &&
	    !reserve(session, REPLY_SIZE + (fetches && !streamed ? bytes : 0)))
		return -EAGAIN;
	const char *data = channel->in + head;
	channel->in += size;
	if (streamed) {
		session->stream.signal_add = signal_add;
		memcpy(session->stream.notice, data - notice_length, notice_length);
		begin_stream(session, request, shape, refusal);
		return REQUEST_COST;
	}
	refusal = take_notice(session, request, data - notice_length, refusal);
	if (likely(!refusal))
		run(session, request, shape, data);
	finish(session, request, refusal, signal_add);
	return (int)bytes + REQUEST_COST;
}

/* Without memory for it, the notice's request fails. */
static int keep_notice_part(struct session *session, size_t length)
{
	if (length > NOTICE_UNIT || session->notice_started + length > P2PRMA_NOTICE_MAX)
		return protocol_fault("an overlong notice");
	int status = channel_gather(session->channel, sizeof(struct request) + length);
	if (status)
		return status;
	if (!session->notice_start && !session->notice_started)
		session->notice_start = malloc(P2PRMA_NOTICE_MAX);
	if (session->notice_start)
		memcpy(session->notice_start + session->notice_started, session->channel->in + sizeof(struct request),
		       length);
	session->notice_started += length;
	session->channel->in += length;
	return 0;
}

static never_inline int execute_any(struct session *session, struct request request)
{
	int status = 0;
	if (likely(request.action < ACTION_SYNC || request.action > ACTION_NOTICE_PART))
		return execute(session, request);
	if (request.action == ACTION_SYNC) {
		session->asked = session->next;
	} else if (request.action == ACTION_REPORTED) {
		session->reported_before = request.offset;
		session->reported_moves = request.width;
	} else if (request.action == ACTION_PRESENCE) {
		session->present = request.width && session->sender->departure;
	} else if ((status = keep_notice_part(session, request.width))) {
		return status;
	}
	session->channel->in += sizeof(request);
	return REQUEST_COST;
}

static always_inline_ int execute_plain(struct session *session, unsigned action, struct request request)
{
	return execute(session, (struct request){(uint8_t)action, request.flags & PLAIN_FLAGS, .width = request.width,
						 request.offset});
}

/* Contiguous bytes, with a signal or notice or in another region. */
static never_inline int execute_contiguous(struct session *session, struct request request)
{
	request.flags &= CONTIGUOUS_FLAGS;
	request.type_and_notice &= ~7;
	if (request.action == P2PRMA_GET)
		return execute(session, request);
	request.action = P2PRMA_PUT;
	if (request.width || (request.flags & ~PLAIN_FLAGS))
		return execute(session, request);
	return execute(session,
		       (struct request){P2PRMA_PUT, request.flags & PLAIN_FLAGS, request.type_and_notice, .width = 0});
}

/* Runs the requests at hand. The commonest are spelled out, so that the compiler drops what they don't use. */
static int serve_input(struct session *session)
{
	const struct channel *channel = session->channel;
	int cost = 0, status;
	do {
		struct request request = request_read(channel->in);
		bool plain = !(request.flags & ~PLAIN_FLAGS) && !request.type_and_notice;
		if (plain && request.action == P2PRMA_PUT) {
			status = execute_plain(session, P2PRMA_PUT, request);
		} else if (plain && request.action == P2PRMA_GET) {
			status = execute_plain(session, P2PRMA_GET, request);
		} else if ((request.action == P2PRMA_PUT || request.action == P2PRMA_GET) &&
			   !(request.flags & ~CONTIGUOUS_FLAGS) && !request_type(request)) {
			status = execute_contiguous(session, request);
		} else if ((status = execute_any(session, request)) > 0 && session->stream.running) {
			return cost + status;
		}
		if (unlikely(status < 0))
			return status == -EAGAIN && cost ? cost : status;
	} while ((cost += status) < (int)STEP_BYTES && channel_input(channel) >= sizeof(struct request));
	return cost;
}

static void answer(struct session *session)
{
	bool done_due = session->told < session->asked || session->next - session->told >= UNANSWERED_MAX;
	struct sender *sender = session->sender;
	deliver_notices(session); /* From here, whoever takes them prompts for the credit that this does not give. */
	bool credit_due = sender_is_due_credit(sender);
	if ((done_due || credit_due) && !session_is_streaming_out(session) && reserve(session, 2 * REPLY_SIZE)) {
		if (credit_due) {
			atomic_exchange(&sender->source->prompted, false); /* Pairs with sender_prompt. */
			size_t credit = sender_owed_credit(sender);
			reply(session, REPLY_CREDIT, credit);
			sender->credited += credit;
		}
		reply(session, REPLY_DONE, 0);
		session->told = session->next;
	}
	session->blocked |= !session->channel->ops->send(session->channel);
}

static never_inline int serve(struct session *session)
{
	struct channel *channel = session->channel;
	uint64_t first = session->next;
	ssize_t budget = STEP_BYTES;
	int status = 0;
	bool was_blocked = session->blocked;
	session->blocked = session->idle = false;
	/* It answers what has arrived before it looks for more. */
	for (bool more = !session->closing || session_is_streaming_out(session); more;) {
		status = unlikely(session->stream.running) ? continue_stream(session)
							   : channel_gather(channel, sizeof(struct request)) ?: serve_input(session);
		more = status > 0 && (budget -= status) > 0 &&
		       (session->stream.running || (channel_has_input(channel) && !session->closing));
	}
	bool worked = budget != (ssize_t)STEP_BYTES, faulty = status < 0 && status != -EAGAIN;
	if (worked)
		count_event(&session->counters, REQUESTS_SERVED, session->next - first);
	/* Before the slot is let go, as it may read borrowed payloads. */
	if (!faulty && (worked || was_blocked || session->closing || load_relaxed(&session->source->prompted)))
		answer(session);
	else if (faulty && channel->borrowed)
		send_replies(session);
	slots_let_go(&session->guard);
	forget_slot(session);
	if (faulty)
		return status;
	if (session->blocked && channel->broken)
		return fault(ECONNRESET, "it left without reading its replies");
	return worked;
}

int session_serve(struct session *session)
{
	if (session->stream.running || session->blocked || session->closing || load_relaxed(&session->source->prompted))
		return serve(session);
	struct channel *channel = session->channel;
	int status = channel_gather(channel, sizeof(struct request));
	if (status != -EAGAIN)
		return status ?: serve(session);
	if (!session->idle && channel->ops->note_idle)
		channel->ops->note_idle(channel);
	session->idle = true;
	return false;
}
