/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * The input as all that an owner sends to an origin with operations of every shape under way. Each buffer is a heap
 * block of its own. Every operation must end exactly once, and bytes may land only where one asked for data.
 */
#include "fuzz.h"

#define UNTOUCHED 0x5a
#define STEPS_MAX 100000

/* With a piece_count, each row is posted as a piece. */
static const p2prma_op shapes[] = {
	{.action = P2PRMA_GET, .count = 8},
	{.action = P2PRMA_PUT, .count = 8},
	{.action = P2PRMA_GET, .count = 10, .rows = 4, .local_stride = 24, .remote_stride = 16},
	{.action = P2PRMA_PUT, .signal_add = 1, .notice = "!", .notice_length = 1},
	{.action = P2PRMA_COMPARE_SWAP, .type = P2PRMA_U32, .count = 3, .rows = 2, .local_stride = 16},
	{.action = P2PRMA_ADD, .type = P2PRMA_U64, .count = 1},
	{.action = P2PRMA_LOAD, .type = P2PRMA_U64, .count = 300},
	{.action = P2PRMA_GET, .count = 1400, .rows = 2, .local_stride = 1500, .signal_add = 1},
	{.action = P2PRMA_PUT, .count = 5000},
	{.action = P2PRMA_GET, .count = 8, .rows = 3, .local_stride = 16, .piece_count = 3},
	{.action = P2PRMA_LOAD, .type = P2PRMA_U64, .count = 175, .rows = 2, .local_stride = 1408, .piece_count = 2},
};

struct posted {
	p2prma_op op;
	p2prma_piece pieces[3];
	size_t width, extent;
	bool awaited;
};

static p2prma_context *context;
static p2prma_queue *queue;
static p2prma_remote *remote;
static struct memory_channel memory;
static bool connected;

static int connect_once(struct path *path, const struct contact *contact, unsigned way, struct source *source,
			struct counters *counters, struct channel **channel)
{
	(void)path, (void)contact, (void)way;
	if (connected)
		return -ENOENT;
	connected = true;
	memory.channel.source = source;
	memory.channel.counters = counters;
	*channel = &memory.channel;
	return 0;
}

static void open_origin(void)
{
	static const struct path_ops dialer = {.id = PATH_TCP, .connect = connect_once};
	static struct path path = {.ops = &dialer};
	struct handle fields = {.flags = RIGHTS_MASK, .key = 1, .length = MIB, .contact.paths = 1 << PATH_TCP};
	p2prma_handle handle;
	context = quiet_context();
	context->host.paths[PATH_TCP] = &path;
	handle_encode(&fields, &handle);
	require(!p2prma_remote_import(context, &handle, &remote));
}

static void post(struct posted *posted, p2prma_op op, bool with_cookie)
{
	posted->width = op.count * type_size(op.type);
	posted->extent = op.rows ? (op.rows - 1) * op.local_stride + posted->width : posted->width;
	posted->awaited = with_cookie;
	op.remote = remote;
	op.cookie = with_cookie ? posted : NULL;
	op.expected = op.local = memset(malloc(posted->extent), UNTOUCHED, posted->extent);
	op.previous = op.action == P2PRMA_COMPARE_SWAP ? malloc(op.rows * posted->width) : NULL;
	posted->op = op;
	for (size_t i = 0; i < op.piece_count; i++)
		posted->pieces[i] = (p2prma_piece){.local = (char *)op.local + i * op.local_stride, .count = op.count};
	if (op.piece_count)
		op = (p2prma_op){op.action,
				 op.type,
				 remote,
				 .cookie = op.cookie,
				 .pieces = posted->pieces,
				 .piece_count = op.piece_count};
	if (with_cookie || op.count != 8)
		require(p2prma_submit(queue, &op, 1) == 1);
	else if (op.action == P2PRMA_PUT)
		require(!p2prma_put(queue, remote, 0, op.local, op.count));
	else
		require(!p2prma_get(queue, remote, 0, op.local, op.count));
}

static void await_all(void)
{
	p2prma_completion completion;
	for (unsigned steps = 0; p2prma_flush(queue, 0) == -ETIMEDOUT; steps++)
		require(steps < STEPS_MAX);
	while (p2prma_queue_poll(queue, &completion, 1, 0)) {
		struct posted *posted = completion.cookie;
		require(posted && posted->awaited && completion.status <= 0);
		posted->awaited = false;
	}
}

static void check_and_free(struct posted *posted)
{
	const p2prma_op *op = &posted->op;
	size_t stride = op->local_stride ?: posted->width, fetched = action_has_source(op->action) ? 0 : posted->width;
	require(!posted->awaited);
	for (size_t row = 0; row < posted->extent; row += stride)
		for (size_t at = row + fetched; at < MIN(row + stride, posted->extent); at++)
			require(((char *)op->local)[at] == UNTOUCHED);
	free(op->local);
	free(op->previous);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct posted posted[array_length(shapes)];
	unsigned choices = size ? *data >> 4 : 0;
	if (!context)
		open_origin();
	memory_channel_open(&memory, &context->host, data, size);
	connected = false;

	/* The owner is silent until all is posted. */
	memory.silent = true;
	require(!p2prma_queue_open(context, &queue) && !p2prma_remote_connect(queue, remote, 0, NULL));
	for (size_t i = 0; i < array_length(shapes); i++)
		post(&posted[i], shapes[(i + choices) % array_length(shapes)], (i + choices / 8) % 2);
	memory.silent = false;
	await_all();
	for (size_t i = 0; i < array_length(shapes); i++)
		check_and_free(&posted[i]);
	require(!p2prma_queue_close(queue));
	return 0;
}

/* Adds a reply that may well fit a request, once or twice. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
	static const size_t values[] = {0, 1, 2, 7, 8, 9, 24, 25, 40, 41, 1216, 1400, 2400, 2801};
	if (!size || draw(&seed, 3))
		return LLVMFuzzerMutate(data, size, max_size);
	enum reply_kind kind = draw(&seed, REPLY_CREDIT + 1);
	size_t value = values[draw(&seed, array_length(values))],
	       payload = kind == REPLY_DATA || kind == REPLY_STREAM ? value : 0;
	uint64_t reply = reply_word(kind, value, FIRST_REQUEST + draw(&seed, 24));
	size = draw(&seed, 4) ? size : 1;
	for (unsigned copies = 1 + draw(&seed, 2); copies; copies--) {
		size = append(data, size, max_size, &reply, sizeof(reply));
		payload = MIN(payload, max_size - size);
		memset(data + size, 1, payload);
		size += payload;
	}
	return size;
}
