/* SPDX-License-Identifier: BSD-3-Clause */
/* Transfers between buffers of their own, each side's of a chosen kind; and into memory that nothing has touched. */
#include <math.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/resource.h>

#include "workloads/gpu.h"
#include "workloads/session.h"

constexpr int REFERENCE_COPIES = 8;

struct buffer {
	p2prma_memory_kind kind;
	unsigned char *data;
	size_t length;
	p2prma_region *region;
	struct rma_key key;
};

const char *const kind_names[KINDS] = {"host", "pinned", "device", "managed"};
static struct buffer mine;
static rma_remote theirs;
static double total_faults, total_advice_ns;

/* Host memory is of the sort that --memory names. */
static struct buffer buffer_open(p2prma_memory_kind kind, size_t length)
{
	const enum memory memory = kind == P2PRMA_MEMORY_HOST ? buffers.memory : MEMORY_REGISTERED;
	struct buffer buffer = {.kind = kind, .length = length};

	if (kind != P2PRMA_MEMORY_HOST)
		buffer.data = gpu_allocate(kind, length);
	else if (memory == MEMORY_POOL)
		buffer.data = rma_pool_alloc(length);
	else if (memory != MEMORY_ALLOCATED)
		buffer.data = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (buffer.data == MAP_FAILED)
		err(EXIT_FAILURE, "can't allocate %zu bytes", length);
	buffer.data = rma_expose(&buffer.region, memory, buffer.data, length, &buffer.key);
	if (p2prma_region_kind(buffer.region) != (int)kind)
		errx(EXIT_FAILURE, "the library does not recognise %s memory; was it built with CUDA?",
		     kind_names[kind]);
	return buffer;
}

static void buffer_close(struct buffer *buffer)
{
	rma_withdraw(&buffer->region);
	if (buffer->kind != P2PRMA_MEMORY_HOST)
		gpu_free(buffer->kind, buffer->data);
	else if (buffers.memory == MEMORY_POOL)
		rma_pool_free(buffer->data);
	else if (buffers.memory != MEMORY_ALLOCATED)
		munmap(buffer->data, buffer->length);
}

static void copy(void *to, const void *from)
{
	if (mine.kind == P2PRMA_MEMORY_HOST)
		memcpy(to, from, mine.length);
	else
		gpu_copy(to, from, mine.length);
}

static bool mine_has_the_pattern()
{
	copy(buffers.sink, mine.data);
	return buffers_take(0, 0, mine.length);
}

static void import_theirs()
{
	struct rma_key key;

	pair_swap(&mine.key, &key, sizeof(key));
	if (pair_side == ORIGIN)
		rma_import(&theirs, &key);
}

static void transfer(unsigned action, size_t count)
{
	const p2prma_op op = {.action = action,
			      .remote = theirs.remote,
			      .count = mine.length,
			      .local = mine.data,
			      .local_region = mine.region};

	while (count--) {
		int status = p2prma_submit(rma_queue, &op, 1);

		must(status < 0 ? status : 0);
	}
	rma_flush(theirs);
}

/* The quickest of a few copies by the driver alone, between these kinds but within this process. */
static double time_cuda_copy(const struct job *job, bool put)
{
	struct buffer other = buffer_open(job->kinds[OWNER], job->size);
	double best = INFINITY;

	gpu_copy(other.data, buffers.sink, job->size);
	for (int i = 0; i < REFERENCE_COPIES; i++) {
		const double start = now_ns();

		gpu_copy(put ? other.data : mine.data, put ? mine.data : other.data, job->size);
		best = fmin(best, now_ns() - start);
	}
	buffer_close(&other);
	return best;
}

static size_t fit(struct job *job)
{
	job->window = smaller(job->window, P2PRMA_QUEUE_DEPTH);
	return job->size;
}

static void prepare(const struct job *job, bool put)
{
	mine = buffer_open(job->kinds[pair_side], job->size);
	copy(mine.data, put == (pair_side == ORIGIN) ? buffers.source : buffers.sink);
	/* An origin with host memory need not have a GPU. */
	if (pair_side == ORIGIN && mine.kind != P2PRMA_MEMORY_HOST)
		findings.cuda_copy_ns = time_cuda_copy(job, put);
	import_theirs();
}

static bool check(bool put)
{
	const bool right = put == (pair_side == ORIGIN) || mine_has_the_pattern();

	if (pair_side == ORIGIN)
		rma_release(&theirs);
	buffer_close(&mine);
	return right;
}

#define KIND_WORKLOAD(verb, action)                                                                                    \
	static void prepare_##verb##s(const struct job *job)                                                           \
	{                                                                                                              \
		prepare(job, action == P2PRMA_PUT);                                                                    \
	}                                                                                                              \
	static void run_##verb##s(const struct job *job, uint64_t first, uint64_t rounds)                              \
	{                                                                                                              \
		for (uint64_t round = first; round < first + rounds; round++)                                          \
			transfer(action, job->window);                                                                 \
	}                                                                                                              \
	static bool check_##verb##s(const struct job *, uint64_t)                                                      \
	{                                                                                                              \
		return check(action == P2PRMA_PUT);                                                                    \
	}                                                                                                              \
	const struct workload verb##_kind = {                                                                          \
		.name = #verb "-kind",                                                                                 \
		.timed = "a " #verb " between buffers of --kind, and its flush",                                       \
		.default_sizes = {MIB},                                                                                \
		.default_window = 1,                                                                                   \
		.uses_kinds = true,                                                                                    \
		.fit = fit,                                                                                            \
		.prepare = prepare_##verb##s,                                                                          \
		.run = run_##verb##s,                                                                                  \
		.check = check_##verb##s,                                                                              \
	};

KIND_WORKLOAD(put, P2PRMA_PUT)
KIND_WORKLOAD(get, P2PRMA_GET)

static double page_faults()
{
	struct rusage usage;

	getrusage(RUSAGE_SELF, &usage);
	return (double)(usage.ru_minflt + usage.ru_majflt);
}

static void prepare_touches(const struct job *job)
{
	total_faults = total_advice_ns = 0;
	if (pair_side == OWNER)
		return;
	mine = buffer_open(job->kinds[ORIGIN], job->size);
	copy(mine.data, buffers.source);
}

/* Both sides run it. Only the put is timed. */
static void touch(const struct job *job, bool advised)
{
	struct {
		double faults, advice_ns;
	} own = {}, other;
	double start = now_ns();

	if (pair_side == OWNER) {
		mine = buffer_open(job->kinds[OWNER], job->size);
		start = now_ns();
		if (advised)
			must(p2prma_region_advise(mine.region, 0, job->size, P2PRMA_PREFETCH,
						  mine.kind == P2PRMA_MEMORY_MANAGED ? 0 : P2PRMA_HOST));
		own.advice_ns = advised ? now_ns() - start : 0;
	}
	import_theirs();
	own.faults = -page_faults();
	if (pair_side == ORIGIN) {
		untimed_ns += now_ns() - start;
		transfer(P2PRMA_PUT, 1);
		start = now_ns();
	}
	pair_meet();
	own.faults += page_faults();
	if (pair_side == OWNER) {
		wrong_arrivals += !mine_has_the_pattern();
		buffer_close(&mine);
	} else {
		rma_release(&theirs);
	}
	pair_swap(&own, &other, sizeof(own));
	total_faults += own.faults + other.faults;
	total_advice_ns += other.advice_ns;
	untimed_ns += now_ns() - start;
}

static void touch_cold(const struct job *job, uint64_t first, uint64_t rounds)
{
	for (uint64_t round = first; round < first + rounds; round++)
		touch(job, workloads[job->workload] == &first_advised);
}

static bool finish_touches(const struct job *, uint64_t rounds)
{
	findings.page_faults = total_faults / (double)rounds;
	findings.advice_ns = total_advice_ns / (double)rounds;
	if (pair_side == ORIGIN)
		buffer_close(&mine);
	return true;
}

#define TOUCH_WORKLOAD                                                                                                 \
	.default_sizes = {8 * MIB}, .uses_kinds = true, .counts_faults = true, .fit = fit, .prepare = prepare_touches, \
	.run = touch_cold, .answer = touch_cold, .check = finish_touches

const struct workload first_touch = {
	.name = "first-touch",
	.timed = "a put into new memory of --kind, and its flush",
	TOUCH_WORKLOAD,
};

const struct workload first_advised = {
	.name = "first-advised",
	.timed = "first-touch after the owner's P2PRMA_PREFETCH",
	TOUCH_WORKLOAD,
};

/* The owner's device memory, into which its kernel reads. */
static struct buffer consumed;

static size_t fit_words(struct job *job)
{
	return job->size = roundup(job->size, sizeof(uint32_t));
}

static void prepare_kernels(const struct job *job)
{
	if (pair_side == ORIGIN)
		return;
	mine = buffer_open(P2PRMA_MEMORY_MANAGED, job->size);
	consumed = buffer_open(P2PRMA_MEMORY_DEVICE, job->size);
	copy(mine.data, buffers.source);
}

/* Both sides run it. Only the owner's advice and kernel are timed. */
static void run_kernels(const struct job *job, uint64_t, uint64_t rounds)
{
	while (rounds--) {
		double start = now_ns(), took = 0, owner_took;

		if (pair_side == OWNER) {
			gpu_send_to_host(mine.data, job->size);
			start = now_ns();
			if (workloads[job->workload] == &kernel_advised)
				must(p2prma_region_advise(mine.region, 0, job->size, P2PRMA_PREFETCH, 0));
			gpu_copy_by_kernel(consumed.data, mine.data, job->size);
			took = now_ns() - start;
		}
		pair_swap(&took, &owner_took, sizeof(took));
		untimed_ns += now_ns() - start - owner_took;
	}
}

static bool check_kernels(const struct job *job, uint64_t)
{
	if (pair_side == ORIGIN)
		return true;
	copy(buffers.sink, consumed.data);
	buffer_close(&mine);
	buffer_close(&consumed);
	return buffers_take(0, 0, job->size);
}

#define KERNEL_WORKLOAD                                                                                                \
	.default_sizes = {8 * MIB}, .uses_kinds = true, .needs_managed_owner = true, .fit = fit_words,                 \
	.prepare = prepare_kernels, .run = run_kernels, .answer = run_kernels, .check = check_kernels

const struct workload kernel_cold = {
	.name = "kernel-cold",
	.timed = "a kernel reads managed memory that lies on the host",
	KERNEL_WORKLOAD,
};

const struct workload kernel_advised = {
	.name = "kernel-advised",
	.timed = "P2PRMA_PREFETCH and then kernel-cold's kernel, together",
	KERNEL_WORKLOAD,
};
