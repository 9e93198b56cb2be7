/* SPDX-License-Identifier: BSD-3-Clause */
/* Origins that die, stop, or lose their region in the middle of a transfer. Here the test is the owner. */
#include "failures.h"

#include <sched.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define ORIGINS_BYTE 0x11
#define MARK 0x77
#define MARK_STRIDE (4 * KIB)

struct stream {
	p2prma_handle handle;
	bool get;
};

/* Signals that it is about to begin, and then transfers the whole region again and again until that is revoked. */
static void stream_until_stale(struct peer *self, void *argument)
{
	const struct stream *stream = argument;
	p2prma_queue *queue = self->queue;
	p2prma_remote *remote = remote_import(self->context, &stream->handle);
	size_t length = p2prma_remote_length(remote);
	unsigned char *local = memset(scratch(length), ORIGINS_BYTE, length);
	int64_t deadline = now_ms() + PATIENCE_MS;
	int status = outcome(queue, p2prma_put_signal(queue, remote, 0, NULL, 0, 1));

	while (!status && now_ms() < deadline)
		status = outcome(queue, stream->get ? p2prma_get(queue, remote, 0, local, length)
						    : p2prma_put(queue, remote, 0, local, length));
	check_eq(status, -ESTALE);
	check(!memchr(local, MARK, length));
}

static struct target own_region(struct rig *rig, size_t length)
{
	struct target whole = {.memory = rig->memory, .length = length, .rights = READ_WRITE};

	target_create(rig->context, &whole);
	memset(whole.data, 0, length);
	return whole;
}

/* Streams through a slice, so that the memory outlasts the release even if it is allocated. */
static p2prma_region *start_stream(struct peer *origin, const struct target *whole, struct stream *stream)
{
	p2prma_region *slice;

	check_ok(p2prma_region_slice(whole->region, 0, whole->length, READ_WRITE, &slice));
	check_ok(p2prma_region_export(slice, &stream->handle));
	peer_start(origin, stream_until_stale, stream);
	check_ok(p2prma_signal_wait(slice, 1, PATIENCE_MS));
	sleep_ms(3);
	return slice;
}

/* One byte of each page is quick enough to get ahead of a copy that is still running. */
static void mark(const struct target *whole, unsigned char value)
{
	for (size_t offset = 0; offset < whole->length; offset += MARK_STRIDE)
		whole->data[offset] = value;
}

static void expect_marks(const struct target *whole)
{
	for (size_t offset = 0; offset < whole->length; offset += MARK_STRIDE)
		check_eq(whole->data[offset], MARK);
}

Scenario(origins, a_release_ends_a_256_mib_put_or_get, BOTH_MEMORIES)
{
	struct peer *origin = rig->owner;
	struct target whole = own_region(rig, scaled(256 * MIB));

	for (int get = 0; get < 2; get++) {
		struct stream stream = {.get = get};

		check_ok(p2prma_region_release(start_stream(origin, &whole, &stream)));
		mark(&whole, MARK);
		peer_finish(origin, &stream);
		expect_marks(&whole);
		mark(&whole, 0);
	}
}

/* Returns whether the origin was stopped in mid-copy, which held the release up. */
static bool release_under_a_stopped_origin(struct peer *origin, const struct target *whole)
{
	struct stream stream = {.get = false};
	p2prma_region *slice = start_stream(origin, whole, &stream);

	peer_stop(origin);
	int status = p2prma_region_release(slice);
	bool held_up = status == -ETIMEDOUT;
	if (held_up) {
		check_contains(p2prma_last_error(), "stopped peer");
		peer_resume(origin);
		status = p2prma_region_release(slice);
	}
	check_ok(status);
	mark(whole, MARK);
	peer_resume(origin);
	peer_finish(origin, &stream);
	expect_marks(whole);
	mark(whole, 0);
	return held_up;
}

Scenario(origins, a_stopped_one_never_writes_after_a_release, ALLOCATED)
{
	struct target whole = own_region(rig, scaled(64 * MIB));
	bool held_up = false;

	/* Only on shm does the origin's own CPU do the writing. There a stop may fall between two copies. */
	for (int tries = on_path("shm") ? 100 : 1; tries && !held_up; tries--)
		held_up = release_under_a_stopped_origin(rig->owner, &whole);
	check_eq(held_up, on_path("shm"));
}

static size_t status_bytes(const char *field)
{
	return proc_bytes("/proc/self/status", field);
}

Scenario(origins, killed_in_mid_transfer_they_leave_nothing_held, BOTH_MEMORIES)
{
	struct target whole = own_region(rig, scaled(16 * MIB));
	struct peer *origins[6];
	size_t mapped = 0, pinned = status_bytes("VmPin:"), descriptors = open_descriptors();

	for (size_t i = 0; i < COUNT_OF(origins); i++)
		origins[i] = peer_spawn(ASLEEP, NULL);
	for (size_t i = 0; i < COUNT_OF(origins); i++) {
		p2prma_region *slice = start_stream(origins[i], &whole, &(struct stream){.get = i % 2});
		size_t waiting = COUNT_OF(origins) - 1 - i;

		peer_kill(origins[i]);
		int64_t start = now_ms();
		check_ok(p2prma_region_release(slice));
		check_le(now_ms() - start, allowance_ms(1000));
		check_soon(open_descriptors() == descriptors + waiting && status_bytes("VmPin:") == pinned);
		/* The first connection gives the service thread its heap. */
		mapped = mapped ?: status_bytes("VmSize:");
	}
#ifndef __SANITIZE_ADDRESS__
	/* The heap may grow a step, but not by five connections' buffers. */
	check_soon(status_bytes("VmSize:") <= mapped + 256 * KIB);
#endif
}

Standalone(origins, killing_both_sides_leaves_no_file)
{
	static const char *const folders[] = {"/dev/shm", "/tmp", "/var/tmp", "/run"};
	struct shm_info segments;
	struct statvfs usage;

	enter_namespaces(CLONE_NEWNS | CLONE_NEWIPC);
	for (size_t i = 0; i < COUNT_OF(folders); i++)
		mount_tmpfs(folders[i], "nr_inodes=1000");
	check_ok(chdir("/tmp") ?: setenv("HOME", "/tmp", 1) ?: unsetenv("TMPDIR") ?: unsetenv("XDG_RUNTIME_DIR"));
	struct peer *origin = peer_spawn(ASLEEP, NULL), *owner = peer_spawn(ASLEEP, NULL);
	exchange(origin, owner, test_path());
	struct target *target = target_open_in(owner, ALLOCATED, MIB, READ_WRITE, NULL);
	peer_start(origin, stream_until_stale, &(struct stream){.handle = target->handle});
	target_await_signal(target, 1);
	peer_kill(origin);
	peer_kill(owner);
	for (size_t i = 0; i < COUNT_OF(folders); i++) {
		check_ok(statvfs(folders[i], &usage));
		check_eq(usage.f_files - usage.f_ffree, 1);
	}
	check(shmctl(0, SHM_INFO, (struct shmid_ds *)&segments) >= 0);
	check_eq(segments.used_ids, 0);
}
