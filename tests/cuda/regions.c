/* SPDX-License-Identifier: BSD-3-Clause */
/* GPU memory as a region: what is refused, revocation, advice, failures and fork. */
#include "base/handle.h"
#include "buffers.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

Scenario(cuda, a_region_knows_its_memory, 0)
{
	p2prma_region *region, *slice;
	char text[1024];

	for (enum kind kind = PINNED; kind <= MANAGED; kind++) {
		struct buffer *buffer = buffer_open(rig, nullptr, kind, 64 * KIB, READ_WRITE | P2PRMA_SHARE_PAGES);

		check_ok(p2prma_region_slice(buffer->target.region, 8, 8, P2PRMA_READ, &slice));
		check_eq(p2prma_region_kind(slice), kind);
		check(p2prma_handle_describe(&buffer->target.handle, text, sizeof(text)) > 0);
		check_contains(text, kind == PINNED   ? "CUDA pinned"
				     : kind == DEVICE ? "CUDA device\n"
						      : "CUDA managed\n");
	}
	check_error(p2prma_region_register(rig->context, cuda_allocate(DEVICE, KIB), 64 * MIB, 0, &region), EINVAL);
	check_contains(p2prma_last_error(), "CUDA allocation");

	CUpointer_attribute question = CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
	unsigned synchronous = 0;
	check_ok(cuPointerGetAttributes(1, &question, &(void *){&synchronous},
					(uintptr_t)buffer_open(rig, nullptr, DEVICE, 8, 0)->target.data));
	check(synchronous);
}

Scenario(cuda, atomics_are_refused_with_a_reason, 0)
{
	struct buffer *pinned = buffer_open(rig, rig->owner, PINNED, 8, READ_WRITE);
	uint64_t before = *(uint64_t *)buffer_fill(pinned, 1), previous;

	for (enum kind kind = DEVICE; kind <= MANAGED; kind++) {
		struct buffer *remote = buffer_open(rig, rig->owner, kind, 8, READ_WRITE);
		p2prma_op add = transfer(P2PRMA_ADD, buffer_open(rig, nullptr, kind, 8, 0), pinned);

		check_error(p2prma_fetch_add(rig->queue, remote->target.remote, 0, 1, nullptr), EOPNOTSUPP);
		check_contains(p2prma_last_error(), "remote region can't be device or managed");
		add.type = P2PRMA_U64;
		add.count = 1;
		check_error(p2prma_submit(rig->queue, &add, 1), EOPNOTSUPP);
		check_contains(p2prma_last_error(), "local_region can't be device or managed");
		check_error(p2prma_remote_map(remote->target.remote, 0, &(void *){nullptr}), EOPNOTSUPP);
	}
	check_ok(outcome(rig->queue, p2prma_fetch_add(rig->queue, pinned->target.remote, 0, 1, &previous)));
	check_eq(previous, before);
}

Scenario(cuda, rights_and_contexts_are_checked, 0)
{
	struct buffer *local = buffer_open(rig, nullptr, DEVICE, 8, 0);
	struct buffer *readable = buffer_open(rig, rig->owner, DEVICE, 8, P2PRMA_READ);
	struct rig other = {.context = context_open(nullptr)};

	check_error(perform(rig->queue, transfer(P2PRMA_PUT, local, readable)), EACCES);
	check_error(
		perform(rig->queue, transfer(P2PRMA_GET, local, buffer_open(rig, rig->owner, DEVICE, 8, P2PRMA_WRITE))),
		EACCES);
	check_error(perform(rig->queue, transfer(P2PRMA_GET, buffer_open(&other, nullptr, DEVICE, 8, 0), readable)),
		    EINVAL);
	check_ok(p2prma_context_close(other.context));
}

Standalone(cuda, a_handle_that_hides_the_kind_cannot_make_a_cpu_touch_it)
{
	require_isolation();
	struct rig rig = {.owner = peer_spawn(ASLEEP, nullptr)};
	rig.context = context_open(nullptr);
	rig.queue = queue_open(rig.context);
	struct buffer *device = buffer_open(&rig, rig.owner, DEVICE, KIB, READ_WRITE);
	unsigned char *contents = buffer_fill(device, 1);
	p2prma_handle *handle = &device->target.handle;
	struct handle fields;

	check_ok(handle_decode(handle, &fields));
	fields.flags &= ~HANDLE_GPU;
	handle_encode(&fields, handle);
	p2prma_remote *remote = remote_import(rig.context, handle);
	check_error(outcome(rig.queue, p2prma_put(rig.queue, remote, 0, "x", 1)), EACCES);
	check_error(outcome(rig.queue, p2prma_get(rig.queue, remote, 0, scratch(KIB), KIB)), EACCES);
	check_error(outcome(rig.queue, p2prma_fetch_add(rig.queue, remote, 0, 1, nullptr)), EACCES);
	buffer_expect(device, contents);
	check_ok(p2prma_context_close(rig.context));
}

struct closing {
	struct buffer *buffer;
	atomic_bool done;
};

static void *close_buffer(void *argument)
{
	struct closing *closing = argument;

	buffer_close(closing->buffer);
	closing->done = true;
	return nullptr;
}

/* Keeps four transfers going across a release. Returns whether it refused one that was posted before it had ended. */
static bool release_cuts_a_transfer_short(p2prma_queue *queue, p2prma_op op, struct buffer *remote)
{
	struct closing closing = {.buffer = remote};
	bool early[4], refused = false, cut_short = false;
	int64_t deadline = now_ms() + PATIENCE_MS;
	size_t under_way = 0, finished = 0;
	pthread_t closer;

	op.cookie = early;
	do {
		if (!refused) {
			check_eq(p2prma_submit(queue, &op, 1), 1);
			*(bool *)op.cookie = !closing.done;
			if (++under_way < COUNT_OF(early)) {
				op.cookie = &early[under_way];
				continue;
			}
		}
		p2prma_completion completion = next_completion(queue);
		under_way--;
		op.cookie = completion.cookie;
		if (!finished++) {
			check_ok(completion.status);
			check_ok(pthread_create(&closer, nullptr, close_buffer, &closing));
		} else if (completion.status) {
			check_eq(completion.status, -ESTALE);
			refused = true;
			cut_short |= *(bool *)completion.cookie;
		}
		check_le(now_ms(), deadline);
	} while (under_way);
	check_ok(pthread_join(closer, nullptr));
	return cut_short;
}

/* The stand-in aborts if memory is freed while a peer has it mapped, and faults if a copy reaches it afterwards. */
Scenario(cuda, released_memory_may_be_freed_in_mid_transfer, ASLEEP | POLLING)
{
	struct buffer *local = buffer_open(rig, nullptr, DEVICE, 2 * MIB, 0);

	/* A release may fall between two transfers, and then the round is repeated. */
	for (unsigned round = 0, tries = 0; round < 4; tries++) {
		struct buffer *remote = buffer_open(rig, rig->owner, round / 2 ? MANAGED : DEVICE, 2 * MIB, READ_WRITE);
		p2prma_op op = transfer(round % 2 ? P2PRMA_GET : P2PRMA_PUT, local, remote);

		check_le(tries, 400);
		round += release_cuts_a_transfer_short(rig->queue, op, remote);
		check_error(perform(rig->queue, op), ESTALE);
	}
}

Scenario(cuda, a_dead_owner_is_a_failure, 0)
{
	struct buffer *local = buffer_open(rig, nullptr, DEVICE, 8 * MIB, 0);
	p2prma_op put = transfer(P2PRMA_PUT, local, buffer_open(rig, rig->owner, DEVICE, 8 * MIB, READ_WRITE));

	check_ok(perform(rig->queue, put));
	peer_stop(rig->owner);
	submit_patiently(rig->queue, put);
	peer_kill(rig->owner);
	int status = perform(rig->queue, put);
	check(status == -ECONNRESET || status == -EHOSTUNREACH);
	check_ok(p2prma_queue_close(rig->queue));
	check(!stand_in || !(counts_in(nullptr).mappings + counts_in(nullptr).pending));
}

Scenario(cuda, a_failed_copy_is_reported_and_cancels_the_signal, 0)
{
	struct peer *owner = peer_spawn(ASLEEP, "log=off");
	struct buffer *local = buffer_open(rig, nullptr, DEVICE, MIB, 0);
	struct buffer *remote = buffer_open(rig, owner, POOL, MIB, READ_WRITE);
	p2prma_op ops[] = {transfer(P2PRMA_PUT, local, remote), transfer(P2PRMA_GET, local, remote)};

	ops[0].signal_add = 1;
	for (int side = 0; side < 2; side++) {
		sabotage(side ? owner : nullptr, (struct stand_in){.denies_pinning = true});
		check_error(perform(rig->queue, ops[0]), ENOMEM);
		sabotage(side ? owner : nullptr, (struct stand_in){});
	}
	for (int side = 0; side < 2; side++) {
		for (size_t trial = 0; trial < 8; trial++) {
			sabotage(side ? owner : nullptr, (struct stand_in){.failing_copy = 1 + trial / 2});
			check_error(perform(rig->queue, ops[trial % 2]), EIO);
			check_contains(p2prma_last_error(), side ? "owner's GPU" : "CUDA could not start a copy");
		}
	}
	check_eq(target_signal(&remote->target), 0);
	buffer_fill(local, 1);
	check_ok(perform(rig->queue, ops[0]));
	buffer_expect_pattern(remote, 1, 1);
}

static int range_attribute(struct buffer *buffer, size_t offset, size_t length, CUmem_range_attribute attribute)
{
	int value;

	check_ok(cuMemRangeGetAttribute(&value, sizeof(value), attribute, (uintptr_t)buffer->target.data + offset,
					length));
	return value;
}

Scenario(cuda, advice_reaches_just_its_range_of_managed_memory, 0)
{
	static const CUmem_range_attribute attributes[] = {
		[P2PRMA_PREFETCH] = CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION,
		[P2PRMA_PREFERRED_LOCATION] = CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION,
		[P2PRMA_ACCESSED_BY] = CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY,
		[P2PRMA_READ_MOSTLY] = CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY,
	};
	struct buffer *device = buffer_open(rig, nullptr, DEVICE, MIB, 0);

	for (int place = P2PRMA_HOST; place <= 0; place++) {
		struct buffer *managed = buffer_open(rig, nullptr, MANAGED, 2 * MIB, 0);

		for (p2prma_advice advice = P2PRMA_PREFETCH; advice <= P2PRMA_READ_MOSTLY; advice++) {
			bool flag = advice == P2PRMA_READ_MOSTLY;

			check_ok(p2prma_region_advise(managed->target.region, MIB, MIB, advice, place));
			check_eq(range_attribute(managed, MIB, MIB, attributes[advice]), flag ? 1 : place);
			check_eq(range_attribute(managed, 0, KIB, attributes[advice]), flag ? 0 : CU_DEVICE_INVALID);
			check_ok(p2prma_region_advise(device->target.region, 0, MIB, advice, place));
		}
		check_error(p2prma_region_advise(managed->target.region, 0, MIB, P2PRMA_PREFETCH, 999), EINVAL);
	}
	check(!stand_in || counts_in(nullptr).pending == 2); /* Neither prefetch was waited for. */
}

Scenario(cuda, a_large_transfer_prefetches_managed_memory, 0)
{
	struct buffer *local = buffer_open(rig, nullptr, MANAGED, 4 * MIB, 0);
	struct buffer *remote = buffer_open(rig, rig->owner, MANAGED, 4 * MIB, READ_WRITE);
	p2prma_op sparse = transfer(P2PRMA_GET, local, remote);

	sparse.count = 32 * KIB;
	sparse.rows = 4;
	sparse.local_stride = sparse.remote_stride = MIB;
	check_ok(perform(rig->queue, sparse));
	check_eq(range_attribute(local, MIB, KIB, CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION), 0);
	check_eq(range_attribute(local, MIB / 2, KIB, CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION),
		 CU_DEVICE_INVALID);
	/* A new buffer, since the driver's record has holes after a prefetch that covers several earlier ones. */
	local = buffer_open(rig, nullptr, MANAGED, 4 * MIB, 0);
	check_ok(p2prma_region_advise(local->target.region, 0, 4 * MIB, P2PRMA_PREFERRED_LOCATION, P2PRMA_HOST));
	check_ok(perform(rig->queue, transfer(P2PRMA_GET, local, remote)));
	check_eq(range_attribute(local, 0, 4 * MIB, CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION), CU_DEVICE_CPU);
	check(!stand_in || !(counts_in(nullptr).page_faults + counts_in(rig->owner).page_faults));
}

Scenario(cuda, closing_gives_everything_back_to_the_driver, 0)
{
	cuda_start();
	size_t before = counts_in(nullptr).objects;
	struct buffer *local = buffer_open(rig, nullptr, POOL, MIB, READ_WRITE);

	check_ok(perform(rig->queue,
			 transfer(P2PRMA_PUT, local, buffer_open(rig, rig->owner, DEVICE, MIB, READ_WRITE))));
	check_ok(perform(rig->queue, transfer(P2PRMA_PUT, local, buffer_open(rig, nullptr, MANAGED, MIB, READ_WRITE))));
	check(counts_in(nullptr).objects > before);
	check_ok(p2prma_context_close(rig->context));
	rig->context = nullptr;
	check_eq(counts_in(nullptr).objects, before);
	check_eq(counts_in(nullptr).mappings, 0);
}

static void begin_capture(struct peer *self, void *stream)
{
	check_ok(cuStreamCreate(stream, CU_STREAM_NON_BLOCKING));
	check_ok(cuStreamBeginCapture(*(CUstream *)stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
}

static void end_capture(struct peer *self, void *stream)
{
	CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

	check_ok(cuStreamEndCapture(*(CUstream *)stream, &(CUgraph){}));
	check_ok(cuStreamDestroy(*(CUstream *)stream));
	check_ok(cuThreadExchangeStreamCaptureMode(&mode));
	check_eq(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
}

/* The owner's calls are made by its service thread, and the origin's by the thread that captures. */
Scenario(cuda, a_graph_capture_survives_the_library_s_calls, 0)
{
	struct buffer *remotes[] = {buffer_open(rig, rig->owner, DEVICE, MIB, READ_WRITE),
				    buffer_open(rig, rig->owner, MANAGED, MIB, READ_WRITE)};
	struct buffer local = {{.length = MIB, .data = cuda_allocate(DEVICE, MIB)}, DEVICE};
	CUstream mine, theirs = nullptr;

	cuda_copy(local.target.data, pattern(MIB, 1), MIB);
	begin_capture(nullptr, &mine);
	peer_call(rig->owner, begin_capture, &theirs);
	check_ok(p2prma_region_register(rig->context, local.target.data, MIB, 0, &local.target.region));
	for (size_t i = 0; i < 2 * COUNT_OF(remotes); i++)
		check_ok(perform(rig->queue, transfer(i % 2 ? P2PRMA_GET : P2PRMA_PUT, &local, remotes[i / 2])));
	check_ok(p2prma_context_close(rig->context));
	rig->context = nullptr;
	peer_call(rig->owner, end_capture, &theirs);
	end_capture(nullptr, &mine);
	for (size_t i = 0; i < COUNT_OF(remotes); i++)
		buffer_expect_pattern(remotes[i], 0, 1);
}

Standalone(cuda, a_driver_that_is_only_loaded_is_not_started)
{
	p2prma_context *context = context_open(nullptr);
	p2prma_region *region;
	CUdevice device;

	check_ok(p2prma_region_register(context, &device, sizeof(device), 0, &region));
	check_eq(p2prma_region_kind(region), P2PRMA_MEMORY_HOST);
	check_eq(cuDeviceGet(&device, 0), CUDA_ERROR_NOT_INITIALIZED);
	check_ok(p2prma_context_close(context));
}

/* The stand-in aborts at any call from the child. */
Scenario(cuda, a_forked_child_leaves_the_driver_alone, 0)
{
	struct buffer *local = buffer_open(rig, nullptr, MANAGED, MIB, 0);
	p2prma_op put = transfer(P2PRMA_PUT, local, buffer_open(rig, rig->owner, DEVICE, MIB, READ_WRITE));
	p2prma_region *region;
	int status;

	check_ok(perform(rig->queue, put));
	pid_t child = fork();
	if (!child) {
		check_error(p2prma_submit(rig->queue, &put, 1), EINVAL);
		check_error(p2prma_region_advise(put.local_region, 0, MIB, P2PRMA_PREFETCH, 0), EINVAL);
		check_ok(p2prma_region_release(put.local_region));
		check_ok(p2prma_context_close(rig->context));
		check_ok(p2prma_region_register(context_open("paths=shm"), &status, sizeof(status), 0, &region));
		_exit(0);
	}
	check_eq(waitpid(child, &status, 0), child);
	check_ok(status);
	check_ok(perform(rig->queue, put));
}
