/* SPDX-License-Identifier: BSD-3-Clause */
#include "fuzz.h"

char *input_as_text(const uint8_t *data, size_t size)
{
	return strndup((const char *)data, size);
}

p2prma_context *quiet_context(void)
{
	p2prma_context *context;
	require(!p2prma_context_open("paths=shm log=off", &context));
	service_stop(&context->service);
	return context;
}

unsigned draw(unsigned *seed, unsigned limit)
{
	return (unsigned)rand_r(seed) % limit;
}

size_t append(uint8_t *data, size_t size, size_t max_size, const void *piece, size_t length)
{
	if (length > max_size - size)
		return size;
	memcpy(data + size, piece, length);
	return size + length;
}

static struct memory_channel *memory_of(struct channel *channel)
{
	return container_of(channel, struct memory_channel, channel);
}

static bool memory_send(struct channel *channel)
{
	struct memory_channel *memory = memory_of(channel);
	for (const char *at = memory->out_buffer; at && at < channel->out; at++)
		memory->digest = (memory->digest ^ (uint8_t)*at) * 0x100000001b3; /* FNV-1a */
	free(memory->out_buffer);
	channel->out = channel->out_end = memory->out_buffer = NULL;
	return true;
}

static bool memory_reserve(struct channel *channel, size_t need)
{
	struct memory_channel *memory = memory_of(channel);
	require(need <= channel->chunk);
	memory_send(channel);
	if (memory->stalls && memory->reserves++ % 2)
		return false;
	channel->out = memory->out_buffer = malloc(need);
	channel->out_end = channel->out + need;
	return true;
}

static int memory_receive(struct channel *channel, size_t need)
{
	struct memory_channel *memory = memory_of(channel);
	size_t kept = channel_input(channel),
	       added = MIN(memory->fragment, (size_t)(memory->input_end - memory->input));
	require(need <= channel->chunk);
	if (kept >= need)
		return 0;
	if (memory->silent)
		return -EAGAIN;
	if (!added)
		return fault(ECONNRESET, "the input has ended");
	char *buffer = malloc(kept + added);
	if (kept)
		memcpy(buffer, channel->in, kept);
	memcpy(buffer + kept, memory->input, added);
	memory->input += added;
	free(memory->in_buffer);
	channel->in = memory->in_buffer = buffer;
	channel->in_end = buffer + kept + added;
	return kept + added >= need ? 0 : -EAGAIN;
}

static int memory_establish(struct channel *channel)
{
	(void)channel;
	return 0;
}

static void memory_arm(struct channel *channel, unsigned interest)
{
	(void)channel;
	(void)interest;
}

static void memory_disconnect(struct channel *channel)
{
	memory_send(channel);
	free(memory_of(channel)->in_buffer);
}

const struct path_ops memory_ops = {
	.id = PATH_TCP,
	.establish = memory_establish,
	.accept = memory_establish,
	.disconnect = memory_disconnect,
	.reserve = memory_reserve,
	.send = memory_send,
	.receive = memory_receive,
	.arm = memory_arm,
};

void memory_channel_open(struct memory_channel *memory, struct host *host, const uint8_t *data, size_t size)
{
	static const size_t fragments[] = {SIZE_MAX, 200, 33, 7};
	/* The least that verbs ever offers, and the most that any path does. */
	static const size_t chunks[] = {1536, 32 * KIB};
	unsigned habits = size ? *data : 0;
	*memory = (struct memory_channel){
		.channel = {.ops = &memory_ops, .host = host, .chunk = chunks[habits >> 2 & 1], .grant.store_fd = -1},
		.input = data + (size > 0),
		.input_end = data + size,
		.fragment = fragments[habits & 3],
		.stalls = habits & 8,
	};
}
