/* SPDX-License-Identifier: BSD-3-Clause */
/* Checks, test data and short forms of library calls that must succeed. */
#include "harness.h"

#include <dirent.h>
#include <net/if.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define PLANTED_OPTION "planted_by_the_test"

void plant_error(void)
{
	p2prma_context *context;

	check_eq(p2prma_context_open(PLANTED_OPTION "=1", &context), -EINVAL);
	check_contains(p2prma_last_error(), PLANTED_OPTION);
}

bool error_is_new(void)
{
	return strchr(p2prma_last_error(), ' ') && !strstr(p2prma_last_error(), PLANTED_OPTION);
}

void check_bytes_at(const char *file, int line, const void *actual, const void *expected, size_t length)
{
	const unsigned char *have = actual, *want = expected;
	size_t first = 0;

	if (!length || !memcmp(have, want, length))
		return;
	while (first < length && have[first] == want[first])
		first++;
	if (first == length)
		fail_at(file, line, "the %zu bytes were still changing", length);
	fail_at(file, line, "byte %zu of %zu is %#x, not %#x", first, length, have[first], want[first]);
}

const char *test_path(void)
{
	return getenv("TEST_PATH") ?: "shm";
}

bool on_path(const char *path)
{
	return !strcmp(test_path(), path);
}

size_t scaled(size_t amount)
{
	size_t slowdown = strtoul(getenv("TEST_SLOWDOWN") ?: "1", NULL, 10);

	return MAX(amount / MAX(slowdown, 1), 1);
}

p2prma_context *context_open(const char *options)
{
	p2prma_context *context;
	char words[512];

	if (options && strstr(options, "paths="))
		snprintf(words, sizeof(words), "%s", options);
	else
		snprintf(words, sizeof(words), "paths=%s %s %s", test_path(), on_path("verbs") ? "" : "interface=lo",
			 options ?: "");
	int opened = p2prma_context_open(words, &context);
	if (opened == -ENODEV && on_path("verbs"))
		skip("no RDMA device");
	check_ok(opened);
	return context;
}

p2prma_queue *queue_open(p2prma_context *context)
{
	p2prma_queue *queue;

	check_ok(p2prma_queue_open(context, &queue));
	return queue;
}

p2prma_remote *remote_import(p2prma_context *context, const p2prma_handle *handle)
{
	p2prma_remote *remote;

	check_ok(p2prma_remote_import(context, handle, &remote));
	return remote;
}

uint64_t counter(p2prma_context *context, const char *name)
{
	p2prma_counter counters[128];
	int count = p2prma_context_counters(context, counters, COUNT_OF(counters));

	check_le(count, COUNT_OF(counters));
	for (int i = 0; i < count; i++)
		if (!strcmp(counters[i].name, name))
			return counters[i].value;
	fail("no counter is named %s", name);
}

int outcome(p2prma_queue *queue, int posted)
{
	return posted < 0 ? posted : p2prma_flush(queue, PATIENCE_MS);
}

int perform(p2prma_queue *queue, p2prma_op op)
{
	return outcome(queue, p2prma_submit(queue, &op, 1));
}

void submit_patiently(p2prma_queue *queue, p2prma_op op)
{
	p2prma_completion failure;
	int accepted;

	while ((accepted = p2prma_submit(queue, &op, 1)) == -EAGAIN)
		check_eq(p2prma_queue_poll(queue, &failure, 1, -1), 0);
	check_eq(accepted, 1);
}

p2prma_completion next_completion(p2prma_queue *queue)
{
	p2prma_completion completion;
	int count;

	/* A wait may also end because there is room again. */
	while (!(count = p2prma_queue_poll(queue, &completion, 1, -1)))
		;
	check_eq(count, 1);
	return completion;
}

void await_signal(p2prma_context *context, enum activity activity, p2prma_region *region, uint64_t at_least)
{
	int64_t deadline = now_ms() + PATIENCE_MS;

	if (activity == ASLEEP)
		check_ok(p2prma_signal_wait(region, at_least, PATIENCE_MS));
	while (p2prma_signal_read(region) < at_least) {
		if (activity == POLLING)
			check_ok(p2prma_progress(context));
		if (now_ms() > deadline)
			fail("the signal stayed at %ju, below %ju", (uintmax_t)p2prma_signal_read(region),
			     (uintmax_t)at_least);
		sched_yield();
	}
}

void *scratch(size_t length)
{
	/* The list keeps every block reachable, so that what LeakSanitizer reports is the library's. */
	static struct block {
		struct block *next;
		_Alignas(16) unsigned char bytes[];
	} *_Atomic blocks;
	struct block *block = calloc(1, sizeof(*block) + length);

	check(block);
	block->next = atomic_exchange(&blocks, block);
	return block->bytes;
}

/* SplitMix64. */
uint64_t random_next(uint64_t *state)
{
	uint64_t mixed = *state += 0x9e3779b97f4a7c15;

	mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
	mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
	return mixed ^ mixed >> 31;
}

uint64_t random_below(uint64_t *state, uint64_t limit)
{
	return random_next(state) % limit;
}

/* A source may be filled again once the owner has seen a later signal: an order that runs through another process. */
const char *__tsan_default_suppressions(void)
{
	return "race_top:^fill_pattern$";
}

void fill_pattern(void *data, size_t length, uint64_t seed)
{
	unsigned char *next = data;
	uint64_t word;

	for (; length >= sizeof(word); length -= sizeof(word), next += sizeof(word)) {
		word = random_next(&seed);
		memcpy(next, &word, sizeof(word));
	}
	word = random_next(&seed);
	memcpy(next, &word, length);
}

void *pattern(size_t length, uint64_t seed)
{
	void *data = scratch(length);

	fill_pattern(data, length, seed);
	return data;
}

int64_t now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

size_t open_descriptors(void)
{
	DIR *directory = opendir("/proc/self/fd");
	size_t count = 0;

	check(directory);
	for (struct dirent *entry; (entry = readdir(directory));)
		count += entry->d_name[0] != '.';
	closedir(directory);
	return count - 1;
}

size_t proc_bytes(const char *file, const char *field)
{
	FILE *stream = fopen(file, "re");
	char line[256];

	check(stream);
	while (fgets(line, sizeof(line), stream))
		if (!strncmp(line, field, strlen(field))) {
			fclose(stream);
			return strtoull(line + strlen(field), NULL, 10) * KIB;
		}
	fail("%s has no %s", file, field);
}

void require_build_folder(void)
{
	char path[PATH_MAX];

	if (!realpath("/proc/self/exe", path))
		skip("this user may not read the build folder");
}

void isolate_network(void)
{
	if (unshare(CLONE_NEWNET) && unshare(CLONE_NEWUSER | CLONE_NEWNET))
		skip("this user may not make a network namespace");
	int control = socket(AF_INET, SOCK_DGRAM, 0);
	if (ioctl(control, SIOCSIFFLAGS, &(struct ifreq){.ifr_name = "lo", .ifr_flags = IFF_UP}))
		skip("this user may not set up a network namespace");
	close(control);
}

/* Soft-RoCE can't leave the first network namespace, so there the whole guest must be cut off, as in tools/rxe-vm. */
void require_isolation(void)
{
	if (!on_path("verbs")) {
		isolate_network();
		return;
	}
	struct if_nameindex *interfaces = if_nameindex();
	check(interfaces);
	for (struct if_nameindex *interface = interfaces; interface->if_name; interface++)
		if (strcmp(interface->if_name, "lo") && strcmp(interface->if_name, "rdma0"))
			skip("this machine has a network; run it in tools/rxe-vm");
	if_freenameindex(interfaces);
}
