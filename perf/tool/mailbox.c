/* SPDX-License-Identifier: BSD-3-Clause */
/* The pair's messages, carried by p2prma itself: each side puts them into the other's mailbox, with a signal. */
#include <string.h>

#include "tool/tool.h"

constexpr int SPINS_PER_CLOCK_READ = 128;
constexpr int YIELD_INTERVAL_NS = 100000;
/* A client that has claimed a server introduces itself at once. */
constexpr int INTRODUCTION_WAITS = 30;

/* The digits change with the messages or the list of workloads; the byte order shows in it too. */
static constexpr uint64_t protocol = 0x7032705065726603;

static struct mailbox {
	uint64_t protocol;
	uint64_t clients;
	unsigned char message[PAIR_MESSAGE_MAX];
} *mailbox;
static p2prma_region *region;
static rma_remote other;
static uint64_t received;

void pair_send(const void *message, size_t length)
{
	rma_put_signal(other, offsetof(struct mailbox, message), message, length, 0);
	rma_flush(other);
}

static bool message_waits()
{
	return p2prma_signal_read(region) > received;
}

void pair_check_alive()
{
	int status = p2prma_put(other.queue, other.remote, 0, "", 0);

	if (status == 0)
		status = p2prma_flush(other.queue, -1);
	/* A side that has sent its last message may leave. */
	if (!message_waits())
		must(status);
}

static void spin_for_message(bool polling)
{
	double checked = now_ns(), yielded = checked;

	for (unsigned spins = 1; !message_waits(); spins++) {
		if (polling)
			rma_progress();
		if (spins % SPINS_PER_CLOCK_READ)
			continue;

		const double now = now_ns();

		/* The other side, or a software device, may be waiting for this very CPU. */
		if (polling && now - yielded > YIELD_INTERVAL_NS) {
			sched_yield();
			yielded = now_ns();
		}
		if (now - checked > PATIENCE_MS * 1e6) {
			pair_check_alive();
			checked = now;
		}
	}
}

void pair_receive(void *message, size_t length, enum waiting waiting)
{
	if (waiting == WAIT_ASLEEP)
		rma_wait_signal(region, received + 1);
	else
		spin_for_message(waiting == WAIT_POLLING);
	received++;
	memcpy(message, mailbox->message, length);
}

void mailbox_open(p2prma_handle *handle)
{
	struct rma_key key;

	rma_open(MEMORY_ALLOCATED);
	mailbox = rma_expose(&region, MEMORY_ALLOCATED, nullptr, sizeof(*mailbox), &key);
	mailbox->protocol = protocol;
	memcpy(handle, key.bytes, sizeof(*handle));
}

static void import_other(const p2prma_handle *handle)
{
	other.queue = rma_queue;
	must(p2prma_remote_import(rma_context, handle, &other.remote));
}

void mailbox_accept()
{
	p2prma_handle client;
	int waits = 0;

	pair_side = OWNER;
	while (p2prma_signal_wait(region, 1, PATIENCE_MS) == -ETIMEDOUT)
		if (__atomic_load_n(&mailbox->clients, __ATOMIC_RELAXED) && ++waits == INTRODUCTION_WAITS)
			errx(EXIT_FAILURE, "lost the client: it connected, and then said nothing");
	pair_receive(&client, sizeof(client), WAIT_ASLEEP);
	import_other(&client);
	pair_send(&protocol, sizeof(protocol));
}

const char *mailbox_connect(const p2prma_handle *server)
{
	uint64_t their_protocol = 0;
	p2prma_handle mine;
	const char *path;

	pair_side = ORIGIN;
	mailbox_open(&mine);
	import_other(server);
	if (p2prma_remote_connect(other.queue, other.remote, -1, &path) < 0)
		errx(EXIT_FAILURE, "can't reach the server: %s", p2prma_last_error());
	/* Nothing is written until it is sure that this is no region of some other program's. */
	if (p2prma_remote_length(other.remote) == sizeof(*mailbox)) {
		rma_get(other, offsetof(struct mailbox, protocol), &their_protocol, sizeof(their_protocol));
		rma_flush(other);
	}
	if (their_protocol != protocol)
		errx(EXIT_FAILURE,
		     "the handle is not from p2prma-perf --serve, or is from another version or byte order");
	if (rma_fetch_increment(other, offsetof(struct mailbox, clients)) != 0)
		errx(EXIT_FAILURE, "the server already has a client; start another with --serve");
	pair_send(&mine, sizeof(mine));
	pair_receive(&their_protocol, sizeof(their_protocol), WAIT_ASLEEP);
	return path;
}
