/* SPDX-License-Identifier: BSD-3-Clause */
#include "buffers.h"

struct errand {
	struct buffer buffer;
	uint64_t signal, seed;
	void *copy; /* In host memory. */
};

void cuda_start()
{
	static thread_local bool started;
	CUcontext context;
	CUdevice device;

	if (started)
		return;
	started = true;
	check_ok(cuInit(0));
	check_ok(cuDeviceGet(&device, 0));
	check_ok(cuDevicePrimaryCtxRetain(&context, device));
	check_ok(cuCtxPushCurrent(context));
}

void *cuda_allocate(enum kind kind, size_t length)
{
	CUdeviceptr pointer = 0;
	void *pinned;

	cuda_start();
	if (kind == HOST)
		return scratch(length);
	if (kind == PINNED) {
		check_ok(cuMemHostAlloc(&pinned, length, 0));
		return pinned;
	}
	if (kind == MANAGED)
		check_ok(cuMemAllocManaged(&pointer, length, CU_MEM_ATTACH_GLOBAL));
	else
		check_ok(kind == POOL ? cuMemAllocAsync(&pointer, length, nullptr) : cuMemAlloc(&pointer, length));
	check_ok(cuStreamSynchronize(nullptr));
	return (void *)(uintptr_t)pointer;
}

/* It waits for the default stream alone, and so not for a copy that the library has left unfinished. */
void cuda_copy(void *to, const void *from, size_t length)
{
	cuda_start();
	check_ok(cuMemcpy((uintptr_t)to, (uintptr_t)from, length));
	check_ok(cuStreamSynchronize(nullptr));
}

static void run_in(struct peer *peer, p2prma_context *context, peer_function *function, struct errand *errand)
{
	if (peer)
		peer_call(peer, function, errand);
	else
		function(&(struct peer){.context = context}, errand);
}

static void create(struct peer *self, void *argument)
{
	struct buffer *buffer = argument;
	struct target *target = &buffer->target;

	if (buffer->kind == MAPPABLE) {
		target->memory = ALLOCATED;
		target_create(self->context, target);
		return;
	}
	target->data = (unsigned char *)cuda_allocate(buffer->kind, LEAD + target->length) + LEAD;
	check_ok(p2prma_region_register(self->context, target->data, target->length, target->rights, &target->region));
	check_eq(p2prma_region_kind(target->region), buffer->kind == POOL ? DEVICE : buffer->kind);
	check_ok(p2prma_region_export(target->region, &target->handle));
}

struct buffer *buffer_open(struct rig *rig, struct peer *peer, enum kind kind, size_t length, unsigned rights)
{
	struct errand *errand = scratch(sizeof(*errand));

	errand->buffer = (struct buffer){{.owner = peer, .length = length, .rights = rights}, kind};
	run_in(peer, rig->context, create, errand);
	errand->buffer.target.remote = remote_import(rig->context, &errand->buffer.target.handle);
	return &errand->buffer;
}

static void fill(struct peer *self, void *argument)
{
	struct errand *errand = argument;
	struct target *target = &errand->buffer.target;

	cuda_copy(target->data, pattern(target->length, errand->seed), target->length);
}

unsigned char *buffer_fill(struct buffer *buffer, uint64_t seed)
{
	run_in(buffer->target.owner, nullptr, fill, &(struct errand){*buffer, .seed = seed});
	return pattern(buffer->target.length, seed);
}

static void fetch(struct peer *self, void *argument)
{
	struct errand *errand = argument;
	struct target *target = &errand->buffer.target;

	errand->copy = malloc(target->length);
	await_signal(self->context, self->activity ?: ASLEEP, target->region, errand->signal);
	cuda_copy(errand->copy, target->data, target->length);
}

static void forget(struct peer *self, void *errand)
{
	free(((struct errand *)errand)->copy);
}

static void expect_after(struct buffer *buffer, uint64_t signal, const unsigned char *bytes)
{
	struct errand errand = {*buffer, .signal = signal};
	struct target copy = buffer->target;

	run_in(copy.owner, nullptr, fetch, &errand);
	copy.data = errand.copy;
	if (copy.owner)
		target_expect(&copy, 0, bytes, copy.length);
	else
		check_bytes(copy.data, bytes, copy.length);
	run_in(copy.owner, nullptr, forget, &errand);
}

void buffer_expect_pattern(struct buffer *buffer, uint64_t signal, uint64_t seed)
{
	expect_after(buffer, signal, pattern(buffer->target.length, seed));
}

void buffer_expect(struct buffer *buffer, const unsigned char *bytes)
{
	expect_after(buffer, 0, bytes);
}

static void destroy(struct peer *self, void *argument)
{
	struct buffer *buffer = argument;
	unsigned char *allocation = buffer->target.data - LEAD;

	check_ok(p2prma_region_release(buffer->target.region));
	if (buffer->kind == PINNED)
		check_ok(cuMemFreeHost(allocation));
	else if (buffer->kind != HOST && buffer->kind != MAPPABLE)
		check_ok(cuMemFree((uintptr_t)allocation));
}

void buffer_close(struct buffer *buffer)
{
	run_in(buffer->target.owner, nullptr, destroy, &(struct errand){.buffer = *buffer});
}

p2prma_op transfer(unsigned action, struct buffer *local, struct buffer *remote)
{
	return (p2prma_op){.action = action,
			   .remote = remote->target.remote,
			   .count = local->target.length,
			   .local = local->target.data,
			   .local_region = local->target.region};
}

void require_stand_in()
{
	if (!stand_in)
		skip("it counts or breaks the driver's calls, which only the stand-in can do");
}

static void read_counts(struct peer *self, void *counts)
{
	*(struct stand_in *)counts = *stand_in();
}

struct stand_in counts_in(struct peer *peer)
{
	struct stand_in counts = {};

	require_stand_in();
	if (peer)
		peer_call(peer, read_counts, &counts);
	return peer ? counts : *stand_in();
}

static void write_counts(struct peer *self, void *argument)
{
	const struct stand_in *wanted = argument;

	stand_in()->failing_copy = wanted->failing_copy ? stand_in()->copies + wanted->failing_copy : 0;
	stand_in()->denies_imports = wanted->denies_imports;
	stand_in()->denies_pinning = wanted->denies_pinning;
}

void sabotage(struct peer *peer, struct stand_in counts)
{
	require_stand_in();
	if (peer)
		peer_call(peer, write_counts, &counts);
	else
		write_counts(nullptr, &counts);
}
