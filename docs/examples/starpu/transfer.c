/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * Small data travels in a notice. For large data, the side that is ready first offers its buffer, and the other moves
 * the bytes in one operation, whose notice ends the offer. If the two offers cross, the receiver moves them.
 *
 * All of this happens in advance(), on one thread at a time. Others hand over transfers whose data is available.
 */
#include "transfer.h"
#include <err.h>
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

constexpr int START_TIMEOUT_MS = 60'000;
constexpr int BATCH = 16;
constexpr int BUCKET_BITS = 12;
constexpr int BUCKETS = 1 << BUCKET_BITS;
/* How many DATA messages a peer may have to keep for receives that are not ready, and how many one CREDIT frees. */
constexpr int WINDOW = 1024;
constexpr int CREDIT_STEP = WINDOW / 4;

enum kind : uint32_t {
	DATA,	     /* The bytes themselves. */
	SOURCE,	     /* A sender's offer. */
	FETCHED,     /* Its end. */
	DESTINATION, /* A receiver's offer. */
	DELIVERED,   /* Its end. */
	CREDIT,
	GOODBYE /* Nothing follows. */
};

struct shape {
	uint64_t row_bytes, rows, stride;
};

struct offer {
	struct shape shape;
	p2prma_handle handle;
};

/* It is sent, and allocated, only up to the end of its body. */
struct message {
	uint64_t tag;
	uint32_t sequence;
	enum kind kind;
	alignas(struct offer) unsigned char body[];
};

constexpr size_t BODY_MAX = P2PRMA_NOTICE_MAX - sizeof(struct message);

/* A message that waits: in a backlog for room, or in a bucket for its transfer. */
struct envelope {
	STAILQ_ENTRY(envelope) link;
	struct peer *peer;
	p2prma_op op;
	size_t body_length;
	struct message message;
};
STAILQ_HEAD(envelopes, envelope);

struct peer {
	uint64_t id;
	p2prma_remote *mailbox;
	const char *path;
	struct envelopes backlog;
	uint32_t sent, received;
	int credits, credits_owed;
	int failure;
	bool has_my_goodbye;
	atomic_bool should_abandon;
};

struct transfer {
	TAILQ_ENTRY(transfer) link;
	starpu_data_handle_t data;
	struct peer *peer;
	uint64_t tag;
	bool is_send;
	transfer_callback *callback;
	void *argument;

	unsigned char *bytes;
	struct shape shape;
	bool is_packed;	       /* The bytes are a copy, made or to be read by the data's interface. */
	p2prma_region *region; /* What this side offered. */
	p2prma_remote *remote; /* What the other side offered. */
};
TAILQ_HEAD(transfers, transfer);

/* Whichever came first of a transfer and its message waits here, oldest first. */
struct bucket {
	struct transfers waiting;
	struct envelopes early;
};

/* StarPU is one to a process, and its allocation hooks take no argument. */
static p2prma_context *context;
static p2prma_queue *queue;
static pthread_t progress_thread;
static int progress_hook; /* Negative if there is that thread instead. */
static atomic_bool is_closing;
static struct peer *peers, **peers_by_id;
static int peer_count;
static struct bucket buckets[BUCKETS];
static struct transfers succeeded = TAILQ_HEAD_INITIALIZER(succeeded);

static struct {
	pthread_mutex_t lock;
	pthread_cond_t all_ended;
	struct transfers ready;
	size_t unfinished;
	int first_failure;
} shared = {.lock = PTHREAD_MUTEX_INITIALIZER, .all_ended = PTHREAD_COND_INITIALIZER};

static void *must_have(void *memory)
{
	if (!memory)
		errx(1, "out of memory for transfers");
	return memory;
}

/* ---- StarPU's data ---- */

static size_t size_of(struct shape shape)
{
	return shape.row_bytes * shape.rows;
}

static struct shape one_row(size_t bytes)
{
	return (struct shape){bytes, 1, bytes};
}

/* Variables, vectors and matrices move in place. Any other interface packs its own. */
static void locate(struct transfer *transfer)
{
	starpu_data_handle_t data = transfer->data;

	switch (starpu_data_get_interface_id(data)) {
	case STARPU_VARIABLE_INTERFACE_ID:
	case STARPU_VECTOR_INTERFACE_ID:
		transfer->shape = one_row(starpu_data_get_size(data));
		break;
	case STARPU_MATRIX_INTERFACE_ID:
		struct starpu_matrix_interface *matrix = starpu_data_get_interface_on_node(data, STARPU_MAIN_RAM);

		transfer->shape =
			(struct shape){matrix->nx * matrix->elemsize, matrix->ny, matrix->ld * matrix->elemsize};
		break;
	default:
		starpu_ssize_t size = 0;

		if (transfer->is_send)
			starpu_data_pack(data, (void **)&transfer->bytes, &size);
		transfer->shape = one_row(size);
		transfer->is_packed = true;
		return;
	}
	transfer->bytes = starpu_data_handle_to_pointer(data, STARPU_MAIN_RAM);
}

/* Only the sender knows how long packed data is. */
static void make_room_if_packed(struct transfer *transfer, size_t size)
{
	if (!transfer->is_packed || transfer->is_send || !size)
		return;
	transfer->shape = one_row(size);
	transfer->bytes = must_have((void *)starpu_malloc_on_node_flags(STARPU_MAIN_RAM, size, 0));
}

static void copy_rows(unsigned char *to, size_t to_stride, const unsigned char *from, size_t from_stride,
		      struct shape shape)
{
	for (size_t row = 0; shape.row_bytes && row < shape.rows; row++)
		memcpy(to + row * to_stride, from + row * from_stride, shape.row_bytes);
}

/* The memory is StarPU's again only once no peer can reach it. A peer that is stopped in mid-copy delays that. */
static void withdraw_offer(struct transfer *transfer)
{
	for (int status; (status = p2prma_region_release(transfer->region));)
		if (status != -ETIMEDOUT)
			errx(1, "%s", p2prma_last_error());
}

static void finish(struct transfer *transfer, int status)
{
	withdraw_offer(transfer);
	p2prma_remote_release(transfer->remote);
	if (transfer->is_packed && !transfer->is_send && !status)
		starpu_data_unpack(transfer->data, transfer->bytes, size_of(transfer->shape)); /* It frees them. */
	else if (transfer->is_packed && transfer->bytes)
		starpu_free_on_node_flags(STARPU_MAIN_RAM, (uintptr_t)transfer->bytes, size_of(transfer->shape), 0);
	if (transfer->callback)
		transfer->callback(transfer->argument, status);
	starpu_data_release_on_node(transfer->data, STARPU_MAIN_RAM);
	free(transfer);

	pthread_mutex_lock(&shared.lock);
	if (!shared.first_failure)
		shared.first_failure = status;
	if (--shared.unfinished == 0)
		pthread_cond_broadcast(&shared.all_ended);
	pthread_mutex_unlock(&shared.lock);
}

/* StarPU takes microseconds to take data back, so that waits until the messages have gone. */
static void succeed(struct transfer *transfer)
{
	TAILQ_INSERT_TAIL(&succeeded, transfer, link);
}

static void finish_succeeded(void)
{
	for (struct transfer *transfer = TAILQ_FIRST(&succeeded), *next; transfer; transfer = next) {
		next = TAILQ_NEXT(transfer, link);
		finish(transfer, 0);
	}
	TAILQ_INIT(&succeeded);
}

/* ---- Messages out ---- */

static struct envelope *make_envelope(struct peer *peer, size_t body_length)
{
	struct envelope *envelope = must_have(malloc(sizeof(*envelope) + body_length));

	*envelope = (struct envelope){.peer = peer, .body_length = body_length};
	return envelope;
}

/* The caller fills in the body, and may give the operation data to move. */
static struct envelope *post(struct peer *peer, enum kind kind, uint64_t tag, size_t body_length)
{
	struct envelope *envelope = make_envelope(peer, body_length);

	envelope->message = (struct message){.tag = tag, .sequence = peer->sent++, .kind = kind};
	envelope->op = (p2prma_op){
		.action = P2PRMA_PUT,
		.remote = peer->mailbox,
		.notice = &envelope->message,
		.notice_length = sizeof(struct message) + body_length,
	};
	STAILQ_INSERT_TAIL(&peer->backlog, envelope, link);
	return envelope;
}

static void discard(struct envelopes *list, struct envelope *envelope)
{
	STAILQ_REMOVE(list, envelope, envelope, link);
	free(envelope);
}

static void say_goodbye(struct peer *peer)
{
	if (!peer->has_my_goodbye)
		post(peer, GOODBYE, 0, 0);
	peer->has_my_goodbye = true;
}

static void clear_backlog(struct peer *peer)
{
	for (struct envelope *envelope; (envelope = STAILQ_FIRST(&peer->backlog));) {
		if (envelope->op.cookie)
			finish(envelope->op.cookie, peer->failure);
		if (envelope->message.kind == GOODBYE)
			peer->has_my_goodbye = false;
		discard(&peer->backlog, envelope);
	}
}

/* What was submitted ends through its completion, and data that has come can still be received. */
static void fail_peer(struct peer *peer, int status)
{
	if (peer->failure)
		return;
	peer->failure = status;
	for (struct bucket *bucket = buckets; bucket < buckets + BUCKETS; bucket++)
		for (struct transfer *transfer = TAILQ_FIRST(&bucket->waiting), *next; transfer; transfer = next) {
			next = TAILQ_NEXT(transfer, link);
			if (transfer->peer == peer) {
				TAILQ_REMOVE(&bucket->waiting, transfer, link);
				finish(transfer, status);
			}
		}
	clear_backlog(peer);
	say_goodbye(peer);
}

/* Each peer has its own backlog, so that a full inbox holds up no other peer. */
static void submit_backlog(struct peer *peer)
{
	while (!STAILQ_EMPTY(&peer->backlog)) {
		p2prma_op ops[BATCH];
		struct envelope *envelope = STAILQ_FIRST(&peer->backlog);
		int count = 0;

		for (; envelope && count < BATCH; envelope = STAILQ_NEXT(envelope, link))
			ops[count++] = envelope->op;
		int accepted = p2prma_submit(queue, ops, count);
		if (accepted == -EAGAIN)
			return;
		if (accepted < 0 && peer->failure)
			clear_backlog(peer);
		else if (accepted < 0)
			fail_peer(peer, accepted);
		for (int i = 0; i < accepted; i++)
			discard(&peer->backlog, STAILQ_FIRST(&peer->backlog));
	}
}

/* ---- The protocol ---- */

static void fail(struct transfer *transfer, int status)
{
	struct peer *peer = transfer->peer;

	finish(transfer, status);
	fail_peer(peer, status);
}

static void send_in_notice(struct transfer *transfer)
{
	struct shape shape = transfer->shape;
	struct envelope *envelope = post(transfer->peer, DATA, transfer->tag, size_of(shape));

	copy_rows(envelope->message.body, shape.row_bytes, transfer->bytes, shape.stride, shape);
	transfer->peer->credits--;
	succeed(transfer);
}

static void receive_from_notice(struct transfer *transfer, const unsigned char *body, size_t length)
{
	struct peer *peer = transfer->peer;

	if (++peer->credits_owed == CREDIT_STEP && !peer->has_my_goodbye) {
		post(peer, CREDIT, 0, 0);
		peer->credits_owed = 0;
	}
	make_room_if_packed(transfer, length);
	if (length != size_of(transfer->shape)) {
		fail(transfer, -EMSGSIZE);
		return;
	}
	copy_rows(transfer->bytes, transfer->shape.stride, body, transfer->shape.row_bytes, transfer->shape);
	succeed(transfer);
}

static int make_offer(struct transfer *transfer)
{
	struct offer offer = {.shape = transfer->shape};
	size_t span = size_of(offer.shape) ? (offer.shape.rows - 1) * offer.shape.stride + offer.shape.row_bytes : 0;
	unsigned rights = transfer->is_send ? P2PRMA_READ : P2PRMA_WRITE;
	int status = p2prma_region_register(context, transfer->bytes, span, rights, &transfer->region);

	if (status < 0 || (status = p2prma_region_export(transfer->region, &offer.handle)) < 0)
		return status;
	enum kind kind = transfer->is_send ? SOURCE : DESTINATION;
	memcpy(post(transfer->peer, kind, transfer->tag, sizeof(offer))->message.body, &offer, sizeof(offer));
	return 0;
}

static int take_offer(struct transfer *transfer, const struct offer *offer)
{
	make_room_if_packed(transfer, size_of(offer->shape));
	if (offer->shape.row_bytes != transfer->shape.row_bytes || offer->shape.rows != transfer->shape.rows)
		return -EMSGSIZE;
	int status = p2prma_remote_import(context, &offer->handle, &transfer->remote);
	if (status < 0)
		return status;

	p2prma_op *op = &post(transfer->peer, transfer->is_send ? DELIVERED : FETCHED, transfer->tag, 0)->op;
	op->action = transfer->is_send ? P2PRMA_PUT : P2PRMA_GET;
	op->remote = transfer->remote;
	op->local = transfer->bytes;
	op->count = offer->shape.rows ? offer->shape.row_bytes : 0;
	op->rows = offer->shape.rows;
	op->local_stride = transfer->shape.stride;
	op->remote_stride = offer->shape.stride;
	op->cookie = transfer;
	return 0;
}

static void match(struct transfer *transfer, enum kind kind, const unsigned char *body, size_t body_length)
{
	if (kind == DATA) {
		receive_from_notice(transfer, body, body_length);
	} else if (kind == FETCHED || kind == DELIVERED) {
		succeed(transfer);
	} else {
		struct offer offer;

		memcpy(&offer, body, sizeof(offer));
		int status = transfer->peer->failure ?: take_offer(transfer, &offer);
		if (status < 0)
			fail(transfer, status);
	}
}

static bool is_for_send(enum kind kind)
{
	return kind == DESTINATION || kind == FETCHED;
}

/* Sends and receives never share one. */
static struct bucket *bucket_of(const struct peer *peer, uint64_t tag, bool is_send)
{
	uint64_t hash = (peer->id + tag) * 0x9e37'79b9'7f4a'7c15;

	return &buckets[(hash >> (64 - BUCKET_BITS) & ~1u) | is_send];
}

static struct transfer *find_waiting(const struct bucket *bucket, const struct peer *peer, uint64_t tag)
{
	struct transfer *transfer = TAILQ_FIRST(&bucket->waiting);

	while (transfer && (transfer->peer != peer || transfer->tag != tag))
		transfer = TAILQ_NEXT(transfer, link);
	return transfer;
}

static void start(struct transfer *transfer)
{
	struct peer *peer = transfer->peer;
	struct bucket *bucket = bucket_of(peer, transfer->tag, transfer->is_send);
	struct envelope *early;

	locate(transfer);
	STAILQ_FOREACH(early, &bucket->early, link)
		if (early->peer == peer && early->message.tag == transfer->tag) {
			match(transfer, early->message.kind, early->message.body, early->body_length);
			discard(&bucket->early, early);
			return;
		}

	bool is_small = size_of(transfer->shape) <= BODY_MAX;
	int status = peer->failure;
	if (!status && transfer->is_send && is_small && peer->credits) {
		send_in_notice(transfer);
		return;
	}
	/* A receiver's offer is taken by the next send with its tag, so no older receive may be waiting for that. */
	if (!status && (transfer->is_send || (!is_small && !find_waiting(bucket, peer, transfer->tag))))
		status = make_offer(transfer);
	if (status < 0)
		fail(transfer, status);
	else
		TAILQ_INSERT_TAIL(&bucket->waiting, transfer, link);
}

static void match_or_keep(struct peer *peer, struct message message, const unsigned char *body, size_t body_length)
{
	struct bucket *bucket = bucket_of(peer, message.tag, is_for_send(message.kind));
	struct transfer *transfer = find_waiting(bucket, peer, message.tag);

	if (!transfer) {
		struct envelope *early = make_envelope(peer, body_length);

		early->message = message;
		memcpy(early->message.body, body, body_length);
		STAILQ_INSERT_TAIL(&bucket->early, early, link);
	} else if (message.kind != DESTINATION) { /* That one has crossed the waiting send's own offer. */
		TAILQ_REMOVE(&bucket->waiting, transfer, link);
		match(transfer, message.kind, body, body_length);
	}
}

/* ---- The progress loop ---- */

static int compare_ids(const void *left, const void *right)
{
	uint64_t a = (*(struct peer *const *)left)->id, b = (*(struct peer *const *)right)->id;

	return (a > b) - (a < b);
}

static void dispatch(const p2prma_notice *notice)
{
	struct peer *key = &(struct peer){.id = notice->sender};
	struct peer **found = bsearch(&key, peers_by_id, peer_count, sizeof(key), compare_ids);
	struct message message;

	if (!found || (*found)->failure)
		return;
	struct peer *peer = *found;
	if (notice->status < 0) {
		fail_peer(peer, notice->status);
		return;
	}
	memcpy(&message, notice->bytes, sizeof(message));
	if (message.kind == GOODBYE)
		fail_peer(peer, -EPIPE);
	else if (message.sequence !=
		 peer->received++) /* A new connection has overtaken the news of the old one's loss. */
		fail_peer(peer, -ECONNRESET);
	else if (message.kind == CREDIT)
		peer->credits += CREDIT_STEP;
	else
		match_or_keep(peer, message, notice->bytes + sizeof(message), notice->length - sizeof(message));
}

static void take_notices(void)
{
	static p2prma_notice notices[BATCH];
	int count = p2prma_notice_receive(context, notices, BATCH, 0);

	for (int i = 0; i < count; i++)
		dispatch(&notices[i]);
}

/* A bare notice has no cookie. If one is lost, so is its connection, and the peer hears of that. */
static int take_completions(void)
{
	p2prma_completion completions[BATCH];
	int count = p2prma_queue_poll(queue, completions, BATCH, 0);

	for (int i = 0; i < count; i++)
		if (completions[i].cookie && completions[i].status < 0)
			fail(completions[i].cookie, completions[i].status);
		else if (completions[i].cookie)
			succeed(completions[i].cookie);
	return count;
}

static void abandon(struct peer *peer)
{
	peer->should_abandon = false;
	p2prma_disconnect(queue, peer->mailbox);
	peer->has_my_goodbye = false;
	fail_peer(peer, -ECANCELED);
	/* Until the failures of what was under way are reported, they would cancel the goodbye. */
	while (take_completions() > 0)
		;
}

static void take_requests(void)
{
	struct transfers ready = TAILQ_HEAD_INITIALIZER(ready);

	pthread_mutex_lock(&shared.lock);
	TAILQ_CONCAT(&ready, &shared.ready, link);
	pthread_mutex_unlock(&shared.lock);
	for (struct transfer *transfer = TAILQ_FIRST(&ready), *next; transfer; transfer = next) {
		next = TAILQ_NEXT(transfer, link);
		start(transfer);
	}
	for (struct peer *peer = peers; peer < peers + peer_count; peer++)
		if (peer->should_abandon)
			abandon(peer);
}

/* Returns whether there was anything to do. */
static bool advance(int timeout_ms)
{
	int events = p2prma_wait(queue, P2PRMA_COMPLETIONS | P2PRMA_NOTICES, timeout_ms);

	if (events & P2PRMA_NOTICES)
		take_notices();
	if (events & P2PRMA_COMPLETIONS)
		take_completions();
	if (events & P2PRMA_WOKEN)
		take_requests();
	for (int rank = 0; events && rank < peer_count; rank++)
		submit_backlog(&peers[rank]);
	finish_succeeded();
	return events;
}

static void *advance_on_own_thread(void *)
{
	while (!is_closing)
		advance(-1);
	return nullptr;
}

/* StarPU calls it between tasks and when idle. While all workers compute, peers can still take up what was offered. */
static unsigned advance_on_worker(void *)
{
	static atomic_flag is_taken;

	if (!atomic_flag_test_and_set(&is_taken)) {
		while (advance(0))
			;
		atomic_flag_clear(&is_taken);
	}
	return false; /* The worker must not sleep. */
}

/* ---- What StarPU's threads call ---- */

static void hand_over(void *argument)
{
	struct transfer *transfer = argument;

	pthread_mutex_lock(&shared.lock);
	TAILQ_INSERT_TAIL(&shared.ready, transfer, link);
	pthread_mutex_unlock(&shared.lock);
	p2prma_wake(queue);
}

static bool is_rank(int rank)
{
	return rank >= 0 && rank < peer_count;
}

static int detach(bool is_send, starpu_data_handle_t data, int rank, uint64_t tag, transfer_callback *callback,
		  void *argument)
{
	if (!is_rank(rank))
		return -EINVAL;
	struct transfer *transfer = must_have(malloc(sizeof(*transfer)));

	*transfer = (struct transfer){
		.data = data,
		.peer = &peers[rank],
		.tag = tag,
		.is_send = is_send,
		.callback = callback,
		.argument = argument,
	};
	pthread_mutex_lock(&shared.lock);
	shared.unfinished++;
	pthread_mutex_unlock(&shared.lock);
	return starpu_data_acquire_on_node_cb_sequential_consistency_quick(
		data, STARPU_MAIN_RAM, is_send ? STARPU_R : STARPU_W, hand_over, transfer, true, true);
}

int transfer_send(starpu_data_handle_t data, int rank, uint64_t tag, transfer_callback *callback, void *argument)
{
	return detach(true, data, rank, tag, callback, argument);
}

int transfer_receive(starpu_data_handle_t data, int rank, uint64_t tag, transfer_callback *callback, void *argument)
{
	return detach(false, data, rank, tag, callback, argument);
}

int transfer_abandon(int rank)
{
	if (!is_rank(rank))
		return -EINVAL;
	peers[rank].should_abandon = true;
	p2prma_wake(queue);
	return 0;
}

int transfer_wait_all(void)
{
	pthread_mutex_lock(&shared.lock);
	while (shared.unfinished)
		pthread_cond_wait(&shared.all_ended, &shared.lock);
	int status = shared.first_failure;
	pthread_mutex_unlock(&shared.lock);
	return status;
}

const char *transfer_path(int rank)
{
	return is_rank(rank) ? peers[rank].path : nullptr;
}

/* ---- Start and end ---- */

static int allocate_hook(unsigned, void **data, size_t size, int)
{
	return p2prma_memory_alloc(context, size, data);
}

static int free_hook(unsigned, void *data, size_t, int)
{
	p2prma_memory_free(context, data);
	return 0;
}

static int greet(struct peer *peer, const p2prma_handle *handle)
{
	int status = p2prma_remote_import(context, handle, &peer->mailbox);

	if (status < 0)
		return status;
	peer->id = p2prma_remote_owner(peer->mailbox);
	peer->credits = WINDOW;
	STAILQ_INIT(&peer->backlog);
	if (peer->id == p2prma_context_id(context))
		return 0;
	status = p2prma_remote_connect(queue, peer->mailbox, START_TIMEOUT_MS, &peer->path);
	return status < 0 ? status : p2prma_put_signal(queue, peer->mailbox, 0, nullptr, 0, 1);
}

/* A rank's death is reported only where it had connected, so this waits for every other rank's greeting. */
static int join(transfer_allgather *allgather)
{
	p2prma_region *mailbox;
	p2prma_handle mine;
	int status;

	if ((status = p2prma_context_open("departures=on", &context)) < 0 ||
	    (status = p2prma_queue_open(context, &queue)) < 0 ||
	    (status = p2prma_region_register(context, nullptr, 0, 0, &mailbox)) < 0 ||
	    (status = p2prma_region_export(mailbox, &mine)) < 0)
		return status;

	p2prma_handle *all = must_have(calloc(peer_count, sizeof(*all)));
	allgather(&mine, all);
	for (int rank = 0; rank < peer_count && !status; rank++)
		status = greet(&peers[rank], &all[rank]);
	free(all);
	qsort(peers_by_id, peer_count, sizeof(*peers_by_id), compare_ids);
	if (status < 0 || (status = p2prma_flush(queue, START_TIMEOUT_MS)) < 0)
		return status;
	return p2prma_signal_wait(mailbox, peer_count - 1, START_TIMEOUT_MS);
}

static void release_all(void)
{
	starpu_malloc_set_hooks(nullptr, nullptr);
	for (struct bucket *bucket = buckets; bucket < buckets + BUCKETS; bucket++)
		while (!STAILQ_EMPTY(&bucket->early))
			discard(&bucket->early, STAILQ_FIRST(&bucket->early));
	p2prma_context_close(context);
	context = nullptr;
	free(peers_by_id);
	free(peers);
	peer_count = 0;
}

/* A thread that shared a core with a worker would cost two context switches for each message. */
static int start_starpu(struct starpu_conf *conf)
{
	starpu_malloc_set_hooks(allocate_hook, free_hook);
	int status = starpu_init(conf);
	if (status < 0)
		return status;

	bool has_spare_cpu = conf->reserve_ncpus > 0;
	progress_hook = has_spare_cpu ? -1 : starpu_progression_hook_register(advance_on_worker, nullptr);
	if (progress_hook < 0 && (status = -pthread_create(&progress_thread, nullptr, advance_on_own_thread, nullptr)))
		starpu_shutdown();
	return status;
}

int transfer_open(int ranks, transfer_allgather *allgather, struct starpu_conf *conf)
{
	peer_count = ranks;
	peers = must_have(calloc(ranks, sizeof(*peers)));
	peers_by_id = must_have(calloc(ranks, sizeof(*peers_by_id)));
	for (int rank = 0; rank < ranks; rank++)
		peers_by_id[rank] = &peers[rank];
	for (struct bucket *bucket = buckets; bucket < buckets + BUCKETS; bucket++) {
		TAILQ_INIT(&bucket->waiting);
		STAILQ_INIT(&bucket->early);
	}
	TAILQ_INIT(&shared.ready);
	shared.first_failure = 0;
	is_closing = false;

	int status = join(allgather);
	if (status < 0)
		warnx("%s", p2prma_last_error());
	if (status < 0 || (status = start_starpu(conf)) < 0)
		release_all();
	return status;
}

/* A peer answers a goodbye with its own, which shows that it has all that came before. */
static void part_from_peers(void)
{
	for (int rank = 0; rank < peer_count; rank++) {
		say_goodbye(&peers[rank]);
		submit_backlog(&peers[rank]);
	}
	for (int rank = 0; rank < peer_count; rank++)
		while (!peers[rank].failure || !STAILQ_EMPTY(&peers[rank].backlog))
			advance(-1);
}

int transfer_close(void)
{
	starpu_task_wait_for_all();
	int status = transfer_wait_all();

	if (progress_hook < 0) {
		is_closing = true;
		p2prma_wake(queue);
		pthread_join(progress_thread, nullptr);
	} else {
		starpu_progression_hook_deregister(progress_hook);
	}
	starpu_shutdown();
	part_from_peers();
	release_all();
	return status;
}
