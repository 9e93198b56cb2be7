/* SPDX-License-Identifier: BSD-3-Clause */
/* Messages are notices. Each operation has a p2prma_submit() call to itself, as in a runtime. */
#include "adapters/engine.h"

constexpr size_t TAKEN_AT_ONCE = 16;
static_assert(MESSAGE_MAX <= P2PRMA_NOTICE_MAX);

struct offer {
	struct message message;
	p2prma_handle handle;
};

static struct runtime runtime;
/* A transfer's cookie is its slot. */
static struct slot {
	uint64_t number;
	p2prma_region *offered;
} slots[ENGINE_WINDOW_MAX];
static size_t incomplete;

void engine_open(const struct runtime *user)
{
	runtime = *user;
}

void engine_close()
{
}

static struct slot *slot_of(uint64_t number)
{
	return &slots[number % ENGINE_WINDOW_MAX];
}

static bool take_completions()
{
	p2prma_completion done[TAKEN_AT_ONCE];
	const int count = must(p2prma_queue_poll(rma_queue, done, TAKEN_AT_ONCE, 0));

	for (int i = 0; i < count; i++, incomplete--) {
		must(done[i].status);
		runtime.finish(((struct slot *)done[i].cookie)->number);
	}
	return count;
}

static void submit(const p2prma_op *op)
{
	int status;

	while ((status = p2prma_submit(rma_queue, op, 1)) == -EAGAIN)
		take_completions();
	must(status);
}

void engine_send(const struct message *message, size_t length)
{
	submit(&(p2prma_op){
		.action = P2PRMA_PUT, .remote = buffers.remote.remote, .notice = message, .notice_length = length});
}

/* The other side hears the message once the transfer is over. */
static void transfer(p2prma_op op, struct message message)
{
	struct slot *slot = slot_of(message.number);

	slot->number = message.number;
	op.cookie = slot;
	op.count = runtime.size;
	op.notice = &message;
	op.notice_length = sizeof(message);
	incomplete++;
	submit(&op);
}

void engine_deliver(uint64_t number, unsigned char *source)
{
	const size_t offset = buffers.their_sink + runtime.sink_offset(number);

	transfer((p2prma_op){.action = P2PRMA_PUT, .remote = buffers.remote.remote, .offset = offset, .local = source},
		 (struct message){MESSAGE_DELIVERED, number});
}

void engine_expect(uint64_t)
{
}

void engine_offer(uint64_t number, unsigned char *source)
{
	struct offer offer = {.message = {MESSAGE_OFFERED, number}};
	p2prma_region **region = &slot_of(number)->offered;

	must(p2prma_region_register(rma_context, source, runtime.size, P2PRMA_READ, region));
	must(p2prma_region_export(*region, &offer.handle));
	engine_send(&offer.message, sizeof(offer));
}

static void fetch(const struct offer *offer)
{
	const uint64_t number = offer->message.number;
	p2prma_op op = {.action = P2PRMA_GET, .local = buffers.sink + runtime.sink_offset(number)};

	must(p2prma_remote_import(rma_context, &offer->handle, &op.remote));
	transfer(op, (struct message){MESSAGE_TAKEN, number});
	p2prma_remote_release(op.remote);
}

static void dispatch(const struct message *message, size_t length)
{
	switch (message->kind) {
	case MESSAGE_OFFERED:
		fetch((const struct offer *)message);
		break;
	case MESSAGE_TAKEN:
		must(p2prma_region_release(slot_of(message->number)->offered));
		[[fallthrough]];
	case MESSAGE_DELIVERED:
		runtime.finish(message->number);
		break;
	default:
		runtime.hear(message, length);
	}
}

bool engine_poll()
{
	p2prma_notice notices[TAKEN_AT_ONCE];
	const bool completed = incomplete && take_completions();
	const int count = must(p2prma_notice_receive(rma_context, notices, TAKEN_AT_ONCE, 0));

	for (int i = 0; i < count; i++)
		dispatch((const struct message *)notices[i].bytes, notices[i].length);
	return completed || count;
}
