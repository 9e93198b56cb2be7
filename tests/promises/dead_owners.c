/* SPDX-License-Identifier: BSD-3-Clause */
/* An origin keeps none of a dead owner's memory alive but its views, though it holds the remotes and makes no call. */
#include "harness.h"

#include <glob.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

constexpr size_t LENGTH = 8 * MIB;
constexpr size_t VIEWED = 64 * KIB;

struct mapping {
	uintptr_t start, end;
	dev_t device;
	ino_t inode;
};

static bool next_mapping(FILE *maps, struct mapping *mapping)
{
	unsigned major, minor;

	/* NOLINTNEXTLINE(*-string-to-number-conversion, cert-err34-c): the kernel writes these. */
	if (fscanf(maps, "%lx-%lx %*s %*s %x:%x %lu%*[^\n]", &mapping->start, &mapping->end, &major, &minor,
		   &mapping->inode) != 5)
		return false;
	mapping->device = makedev(major, minor);
	return true;
}

/* Fills in the mapping that holds `start`. */
static void find_mapping(struct peer *self, void *argument)
{
	struct mapping *mapping = argument;
	uintptr_t address = mapping->start;
	FILE *maps = fopen("/proc/self/maps", "re");

	do
		check(maps && next_mapping(maps, mapping));
	while (mapping->end <= address);
	check(mapping->inode);
	fclose(maps);
}

static struct mapping file_behind(const struct target *target)
{
	struct mapping mapping = {.start = (uintptr_t)target->data + 8 * KIB};

	peer_call(target->owner, find_mapping, &mapping);
	return mapping;
}

static size_t bytes_mapped(const struct mapping *file)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	size_t bytes = 0;

	check(maps);
	for (struct mapping mapping; next_mapping(maps, &mapping);)
		if (mapping.device == file->device && mapping.inode == file->inode)
			bytes += mapping.end - mapping.start;
	fclose(maps);
	return bytes;
}

static size_t descriptors_open(const struct mapping *file)
{
	size_t count = 0;
	struct stat status;
	glob_t found;

	check_ok(glob("/proc/self/fd/*", 0, nullptr, &found));
	for (char **path = found.gl_pathv; *path; path++)
		count += !stat(*path, &status) && status.st_dev == file->device && status.st_ino == file->inode;
	globfree(&found);
	return count;
}

static void await_letting_go(const struct mapping *file, size_t bytes_viewed)
{
	for (int64_t deadline = now_ms() + PATIENCE_MS; bytes_mapped(file) > bytes_viewed || descriptors_open(file);
	     usleep(20'000))
		if (now_ms() > deadline)
			fail("%zu KiB are still mapped, and %zu descriptors open", bytes_mapped(file) / KIB,
			     descriptors_open(file));
}

static struct target *mapped_target(struct rig *rig, p2prma_queue *queue)
{
	struct target *target = target_open(rig, LENGTH, READ_WRITE);

	check_ok(outcome(queue, p2prma_put(queue, target->remote, 16 * KIB, scratch(LENGTH / 2), LENGTH / 2)));
	return target;
}

static void expect_dead(p2prma_queue *queue, const struct target *target)
{
	int status = outcome(queue, p2prma_put(queue, target->remote, 16 * KIB, "x", 1));

	check(status == -EHOSTUNREACH || status == -ECONNRESET);
}

Scenario(dead_owners, are_let_go_by_an_idle_origin, ALLOCATED | SHARED_PAGES)
{
	p2prma_queue *second = queue_open(rig->context);
	struct target *targets[] = {mapped_target(rig, rig->queue), mapped_target(rig, second)};
	struct mapping file = file_behind(targets[0]);

	check_le(LENGTH / 2, bytes_mapped(&file));
	peer_kill(rig->owner);
	await_letting_go(&file, 0);
	expect_dead(rig->queue, targets[0]);
	expect_dead(second, targets[1]);
	check_eq(bytes_mapped(&file), 0);
}

Scenario(dead_owners, are_let_go_though_no_connection_was_left_to_tell, ALLOCATED)
{
	struct target *target = mapped_target(rig, rig->queue);
	struct mapping file = file_behind(target);

	check_le(LENGTH / 2, bytes_mapped(&file));
	check_ok(p2prma_queue_close(rig->queue));
	peer_kill(rig->owner);
	await_letting_go(&file, 0);
	expect_dead(queue_open(rig->context), target);
}

Scenario(dead_owners, leave_a_view_valid_until_its_remote_is_released, ALLOCATED)
{
	struct target *large = mapped_target(rig, rig->queue), *viewed = target_open(rig, VIEWED, READ_WRITE);
	struct mapping file = file_behind(large);
	const void *contents = pattern(VIEWED, 1);
	void *view;

	target_write(viewed, 0, contents, VIEWED);
	check_ok(p2prma_remote_map(viewed->remote, PATIENCE_MS, &view));
	check_le(LENGTH / 2, bytes_mapped(&file));
	peer_kill(rig->owner);
	await_letting_go(&file, VIEWED + 2 * getpagesize());
	check_bytes(view, contents, VIEWED);
	memset(view, 0, VIEWED);
	p2prma_remote_release(viewed->remote);
	await_letting_go(&file, 0);
}
