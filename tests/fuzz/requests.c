/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * The input as all that an origin sends to the executor. Each region is a heap block of its own, so AddressSanitizer
 * guards the ranges. The rights are checked here: what may not be written stays as it was, and the replies are the same
 * whatever is in the memory that may not be read.
 */
#include "fuzz.h"
#include "owner/session.h"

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
	context->host.options.departures = true;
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
		slots_at(&context->owner.slots, i)->flags &= ~SLOT_WRITABLE;
	}
	memory_channel_open(&memory, &context->host, data, size);
	require(!session_open(&context->owner, &memory.channel));
	struct source *source = memory.channel.source;
	struct session *session = source->object;
	source_lock(source);
	while (session_serve(session) >= 0)
		require(session->sender->received - session->sender->credited <= P2PRMA_INBOX_DEPTH);
	session_end(session);
	source_unlock(source);
	while (p2prma_notice_receive(context, &notice, 1, 0))
		require(notice.length <= P2PRMA_NOTICE_MAX && notice.status == (notice.length ? 0 : -ECONNRESET));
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

/* Adds a request that is at or near the edge of what is allowed. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
	static const size_t widths[] = {0, 1, 4, 8, 24, 600, LENGTH};
	static const unsigned notices[] = {1,	NOTICE_UNIT,	   NOTICE_UNIT + 1,
					   700, P2PRMA_NOTICE_MAX, P2PRMA_NOTICE_MAX + 1};
	if (!size || draw(&seed, 3))
		return LLVMFuzzerMutate(data, size, max_size);
	struct request request = {
		.action = (uint8_t)(P2PRMA_PUT + draw(&seed, draw(&seed, 2) ? P2PRMA_XOR - P2PRMA_PUT + 1 : 2)),
		.width = (uint32_t)widths[draw(&seed, array_length(widths))],
	};
	/* Few flags are likelier to fit together, and none at all take the executor's shortest way. */
	if (draw(&seed, 4)) {
		request.flags = (uint8_t)draw(&seed, 256);
		request.flags = (uint8_t)((request.flags & draw(&seed, 256)) | REQUEST_REGION);
		request.type_and_notice = (uint16_t)draw(&seed, P2PRMA_F64 + 1);
		if (!draw(&seed, 4))
			request.type_and_notice |= notices[draw(&seed, array_length(notices))] << 3;
	} else if (!draw(&seed, 3)) {
		request.action = (uint8_t)(ACTION_SYNC + draw(&seed, ACTION_NOTICE_PART - ACTION_SYNC + 2));
		request.width = notices[draw(&seed, array_length(notices))];
	}
	struct request_region region = {KEY, draw(&seed, 2) ? OPEN : draw(&seed, REGIONS + 1)};
	struct request_rows shape = {request.flags & REQUEST_ROWS ? 1 + draw(&seed, 3) : 1, request.width + 8};
	request.offset = draw(&seed, 2) ? 0 : LENGTH - shape.rows * shape.stride + 8 + draw(&seed, 2);
	size_t end = request_head_size(request) + action_operands(request.action) * request.width * shape.rows;
	size = draw(&seed, 2) ? 1 : size;
	if (end > max_size - size)
		return size;
	memset(data + size, 1, end);
	size_t at = append(data, size, max_size, &request, sizeof(request));
	if (request.flags & REQUEST_REGION)
		at = append(data, at, max_size, &region, sizeof(region));
	if (request.flags & REQUEST_ROWS)
		append(data, at, max_size, &shape, sizeof(shape));
	return size + end;
}
