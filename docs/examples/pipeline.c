/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * A producer streams blocks into a consumer's ring, and each sleeps in epoll. A notice announces a block, and another
 * brings back the credit for its slot. The consumer prints its handle and the producer reads it:
 *
 *     pipeline consume | pipeline produce
 */
#include "example.h"
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>

enum { BLOCKS = 2000, WORDS = 8192, SLOTS = 8, BUFFERS = 4 };

struct block {
	uint64_t words[WORDS];
};

static p2prma_context *context;
static p2prma_queue *queue;
static int events;

static uint64_t word(uint64_t block, uint64_t index)
{
	return block << 32 | index;
}

static void watch(int fd)
{
	if (epoll_ctl(events, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}) < 0)
		err(1, "epoll_ctl");
}

/* A real program would have its sockets and timers in the same set. */
static void sleep_until_event(void)
{
	struct epoll_event event;
	int count = epoll_wait(events, &event, 1, TIMEOUT_MS);

	if (count < 0 && errno != EINTR)
		err(1, "epoll_wait");
	if (count == 0)
		errx(1, "the other side has gone silent");
}

/* Returns the cookie of a finished operation, or nullptr. */
static void *take_completion(void)
{
	p2prma_completion completion;

	if (!check(p2prma_queue_poll(queue, &completion, 1, 0)))
		return nullptr;
	if (completion.status < 0)
		errx(1, "a transfer failed: %s", strerror(-completion.status));
	return completion.cookie;
}

static bool take_notice(void *message, size_t length)
{
	p2prma_notice notice;

	if (!check(p2prma_notice_receive(context, &notice, 1, 0)))
		return false;
	if (notice.length != length)
		errx(1, "a notice has %zu bytes, not %zu", notice.length, length);
	memcpy(message, notice.bytes, length);
	return true;
}

static int try_notify(p2prma_remote *remote, const void *message, size_t length)
{
	p2prma_op op = {.action = P2PRMA_PUT, .remote = remote, .notice = message, .notice_length = length};

	return try_submit(queue, &op);
}

static void consume(void)
{
	char text[P2PRMA_HANDLE_TEXT_SIZE];
	p2prma_region *region;
	p2prma_remote *producer;
	p2prma_handle handle;

	check(p2prma_region_alloc(context, SLOTS * sizeof(struct block), P2PRMA_WRITE, &region));
	check(p2prma_region_export(region, &handle));
	check(p2prma_handle_format(&handle, text, sizeof(text)));
	if (puts(text) == EOF || fflush(stdout) == EOF)
		err(1, "standard output");
	while (!take_notice(&handle, sizeof(handle)))
		sleep_until_event();
	check(p2prma_remote_import(context, &handle, &producer));

	const struct block *ring = p2prma_region_data(region);
	uint64_t consumed = 0, credited = 0, number;

	while (credited < BLOCKS) {
		sleep_until_event();
		take_completion(); /* reports a credit that failed */
		for (; take_notice(&number, sizeof(number)); consumed++)
			for (size_t i = 0; i < WORDS; i++)
				if (ring[number % SLOTS].words[i] != word(consumed, i))
					errx(1, "block %zu is wrong at word %zu", (size_t)consumed, i);
		/* One notice returns all the slots so far. If there is no room, the queue wakes us when there is. */
		if (credited < consumed && try_notify(producer, &consumed, sizeof(consumed)))
			credited = consumed;
	}
	warnx("%d blocks through %d slots: correct", BLOCKS, SLOTS);
}

/* The producer has no memory to offer, but a notice needs a region to be sent to. */
static void introduce_myself(p2prma_remote *consumer)
{
	p2prma_region *mailbox;
	p2prma_handle handle;

	check(p2prma_region_alloc(context, 0, 0, &mailbox));
	check(p2prma_region_export(mailbox, &handle));
	while (!try_notify(consumer, &handle, sizeof(handle)))
		sleep_until_event();
}

static int try_send(p2prma_remote *consumer, struct block *buffer, uint64_t number)
{
	p2prma_op put = {
		.action = P2PRMA_PUT,
		.remote = consumer,
		.offset = number % SLOTS * sizeof(*buffer),
		.local = buffer,
		.count = sizeof(*buffer),
		.notice = &number,
		.notice_length = sizeof(number),
		.cookie = buffer,
	};

	for (size_t i = 0; i < WORDS; i++)
		buffer->words[i] = word(number, i);
	return try_submit(queue, &put);
}

static void produce(void)
{
	char text[P2PRMA_HANDLE_TEXT_SIZE];
	p2prma_remote *consumer;
	p2prma_handle handle;

	if (!fgets(text, sizeof(text), stdin))
		errx(1, "expected the consumer's handle on standard input");
	check(p2prma_handle_parse(text, &handle));
	check(p2prma_remote_import(context, &handle, &consumer));
	introduce_myself(consumer);

	static struct block buffers[BUFFERS];
	struct block *idle[BUFFERS], *finished;
	size_t idle_count = BUFFERS;
	uint64_t sent = 0, credited = 0;

	for (size_t i = 0; i < BUFFERS; i++)
		idle[i] = &buffers[i];
	while (credited < BLOCKS) {
		/* A block needs a buffer here, which a completion frees, and a slot there, which a credit frees. */
		while (sent < BLOCKS && idle_count && sent < credited + SLOTS &&
		       try_send(consumer, idle[idle_count - 1], sent)) {
			idle_count--;
			sent++;
		}
		sleep_until_event();
		while ((finished = take_completion()))
			idle[idle_count++] = finished;
		take_notice(&credited, sizeof(credited));
	}
}

int main(int argc, char **argv)
{
	if (argc != 2 || (strcmp(argv[1], "consume") != 0 && strcmp(argv[1], "produce") != 0))
		errx(2, "usage: pipeline consume | pipeline produce");
	events = epoll_create1(EPOLL_CLOEXEC);
	if (events < 0)
		err(1, "epoll_create1");
	check(p2prma_context_open(nullptr, &context));
	check(p2prma_queue_open(context, &queue));
	watch(check(p2prma_notice_fd(context)));
	watch(check(p2prma_queue_fd(queue)));
	if (strcmp(argv[1], "consume") == 0)
		consume();
	else
		produce();
	check(p2prma_context_close(context));
	return 0;
}
