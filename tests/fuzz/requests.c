/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * The input as all that an origin sends to the executor. Each region is a heap block of its own, so AddressSanitizer
 * guards the ranges. The rights are checked here: what may not be written stays as it was, and the replies are the same
 * whatever is in the memory that may not be read.
 */
#include "fuzz.h"

#include <sys/mman.h>

#define LENGTH 5000
#define KEY 1 /* Of every region, where a fuzzer can find it. */

/* Their slots have these numbers. */
enum { OPEN, MISALIGNED, READ_ONLY, WRITE_ONLY, NO_RIGHTS, EMPTY, PROTECTED, RELEASED, REGIONS };

static p2prma_context *context;
static char *memories[REGIONS];

static void open_regions(void)
{
	static const unsigned lacking[REGIONS] = {
		[READ_ONLY] = P2PRMA_WRITE, [WRITE_ONLY] = P2PRMA_READ, [NO_RIGHTS] = RIGHTS_MASK};
	p2prma_region *region = NULL;
	context = quiet_context();
	for (unsigned i = 0; i < REGIONS; i++) {
		if (i == PROTECTED)
			memories[i] = mmap(NULL, LENGTH, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		else if (i != EMPTY)
			memories[i] = malloc(LENGTH + (i == MISALIGNED));
		if (i == MISALIGNED)
			memories[i]++;
		require(!p2prma_region_register(context, memories[i], memories[i] ? LENGTH : 0,
						RIGHTS_MASK & ~lacking[i], &region));
		require(region->index == i);
		slot_publish(region->slot, region->key = KEY);
	}
	require(!p2prma_region_release(region));
	free(memories[RELEASED]);
}

static bool is_filled(const char *memory, char value)
{
	return *memory == value && !memcmp(memory, memory + 1, LENGTH - 1);
}

/* Returns a digest of the replies. */
static uint64_t serve(const uint8_t *data, size_t size, char secret)
{
	struct memory_channel memory;
	p2prma_notice notice;
	for (unsigned i = 0; i < EMPTY; i++) {
		memset(memories[i], i < WRITE_ONLY ? 1 : secret, LENGTH);
		/* A region's first write takes another way, which cuts the replies differently. */
		slots_find(&context->owner.slots, i)->flags &= ~SLOT_WRITABLE;
	}
	memory_channel_open(&memory, &context->host, data, size);
	require(!session_open(&context->owner, &memory.channel));
	struct session *session = container_of(memory.channel.source, struct session, source);
	while (session_serve(session) >= 0)
		require(session->letters <= P2PRMA_INBOX_DEPTH);
	session_disown(&memory.channel);
	while (p2prma_notice_receive(context, &notice, 1, 0))
		require(notice.length && notice.length <= P2PRMA_NOTICE_MAX);
	require(is_filled(memories[READ_ONLY], 1) && is_filled(memories[NO_RIGHTS], secret));
	return memory.digest;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	if (!context)
		open_regions();
	require(serve(data, size, 2) == serve(data, size, 3));
	return 0;
}

/* Aims at a region, and adds a short request near its start or end. */
static size_t add_short(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
	size_t width = 1 + draw(&seed, draw(&seed, 2) ? 8 : draw(&seed, 8) ? P2PRMA_COPY_MAX : SHORT_WIDTH_MAX);
	size_t offset = draw(&seed, 2) ? 0 : LENGTH - width + draw(&seed, 2);
	unsigned action = ACTION_SHORT_PUT + (unsigned)draw(&seed, 4);
	uint64_t words[] = {ACTION_AIM | (uint64_t)draw(&seed, REGIONS + 1) << 32, KEY,
			    short_request(action, offset, width)};
	size_t end = AIM_SIZE + short_size(action, width);
	if (end > max_size - size)
		return size;
	memset(data + size, 1, end);
	append(data, size, max_size, words, sizeof(words));
	return size + end;
}

/* Adds a request that is at or near the edge of what is allowed. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
	static const size_t widths[] = {0, 1, 4, 8, 24, 600, LENGTH};
	if (!size || draw(&seed, 3))
		return LLVMFuzzerMutate(data, size, max_size);
	if (!draw(&seed, 4))
		return add_short(data, draw(&seed, 2) ? 1 : size, max_size, seed);
	struct request request = {
		.action = (uint8_t)(P2PRMA_PUT + draw(&seed, draw(&seed, 2) ? P2PRMA_XOR : 2)),
		.type = (uint8_t)draw(&seed, P2PRMA_F64 + 1),
		.flags = (uint8_t)draw(&seed, REQUEST_FLAGS + 1),
		.slot = draw(&seed, 2) ? OPEN : draw(&seed, REGIONS + 1),
		.key = KEY,
		.width = widths[draw(&seed, array_length(widths))],
	};
	request.flags &= draw(&seed, REQUEST_FLAGS + 1); /* Fewer flags are likelier to fit together. */
	struct request_rows shape = {request.flags & REQUEST_ROWS ? 1 + draw(&seed, 3) : 1, request.width + 8};
	request.offset = draw(&seed, 2) ? 0 : LENGTH - shape.rows * shape.stride + 8 + draw(&seed, 2);
	size_t end = sizeof(request) + request_extras_size(&request) +
		     action_operands(request.action) * request.width * shape.rows;
	size = draw(&seed, 2) ? 1 : size;
	if (end > max_size - size)
		return size;
	memset(data + size, 1, end);
	size_t rows_at = append(data, size, max_size, &request, sizeof(request));
	if (request.flags & REQUEST_ROWS)
		append(data, rows_at, max_size, &shape, sizeof(shape));
	return size + end;
}
