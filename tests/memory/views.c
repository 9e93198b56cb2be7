/* SPDX-License-Identifier: BSD-3-Clause */
/* What a p2prma_remote_map() view keeps of its owner's memory, and for how long. */
#include "inspect.h"
#include "memory/view.h"

#include <sys/stat.h>

static unsigned char *view_of(p2prma_remote *remote)
{
	void *data;

	check_ok(p2prma_remote_map(remote, PATIENCE_MS, &data));
	return data;
}

static void fill(struct peer *self, void *argument)
{
	struct target *target = argument;

	memset(target->data, 7, target->length);
}

static struct target *filled(struct rig *rig, size_t length)
{
	struct target *target = target_open(rig, length, READ_WRITE);

	peer_call(rig->owner, fill, target);
	return target;
}

static void expect_filled(const unsigned char *data, size_t length)
{
	check(*data == 7 && !memcmp(data, data + 1, length - 1));
}

static void view_in_peer(struct peer *self, void *target)
{
	view_of(remote_import(self->context, &((struct target *)target)->handle));
}

Scenario(views, memory_goes_back_when_its_last_viewer_lets_go_or_dies, ALLOCATED)
{
	int store = open_store(rig->owner->pid);
	struct peer *other = peer_spawn(ASLEEP, nullptr);
	struct target *both = filled(rig, 40 * MIB), *theirs = filled(rig, 8 * MIB), *parent = filled(rig, 8 * MIB);
	struct target *slice = target_slice(parent, MIB, MIB, READ_WRITE, rig->context);
	struct target *inner = target_slice(slice, 5, 100, P2PRMA_READ, rig->context);
	unsigned char *views[] = {view_of(both->remote), view_of(inner->remote)};
	struct target *all[] = {both, theirs, inner, slice, parent};

	peer_call(other, view_in_peer, both);
	peer_call(other, view_in_peer, theirs);
	for (size_t i = 0; i < COUNT_OF(all); i++)
		check_ok(target_release(all[i]));
	check_le(56 * MIB, store_resident(store));
	peer_kill(other);
	await_store_resident(store, 49 * MIB);
	expect_filled(views[0], 40 * MIB);
	p2prma_remote_release(both->remote);
	await_store_resident(store, 9 * MIB);
	expect_filled(views[1], 100);
	p2prma_remote_release(inner->remote);
	await_store_resident(store, MIB);
}

/* The kernel searches a file's locks one by one, at each new lock and each question. */
Scenario(views, thousands_take_few_file_locks_and_end_one_by_one, ALLOCATED)
{
	constexpr size_t count = 3000;
	int store = open_store(rig->owner->pid);
	struct target *targets[count];
	unsigned char *views[count];
	struct stat status;
	char inode[32];

	for (size_t i = 0; i < count; i++) {
		views[i] = view_of((targets[i] = filled(rig, 4 * PAGE))->remote);
		check_ok(target_release(targets[i]));
	}
	check_ok(fstat(store, &status));
	snprintf(inode, sizeof(inode), ":%lu ", status.st_ino);
	check_le(1, count_lines("/proc/locks", inode));
	check_le(count_lines("/proc/locks", inode), 128);
	for (size_t i = 0; i < count; i++)
		if (i % 3)
			p2prma_remote_release(targets[i]->remote);
	await_store_resident(store, count / 3 * 4 * PAGE + MIB);
	for (size_t i = 0; i < count; i += 3)
		expect_filled(views[i], 4 * PAGE);
}

/* Regions of every size, of which two are viewed. One of those has been released. */
static void view_two_of_many(struct rig *rig, unsigned char *views[2])
{
	for (size_t length = 100; length < 64 * MIB; length *= 3) {
		filled(rig, length);
		check_ok(target_release(filled(rig, length)));
	}
	struct target *released = filled(rig, 100000);
	views[0] = view_of(released->remote);
	views[1] = view_of(filled(rig, 100)->remote);
	check_ok(target_release(released));
	for (int i = 0; i < 2000; i++)
		filled(rig, 1000);
}

Scenario(views, a_closed_owner_leaves_only_what_is_viewed, ALLOCATED)
{
	int store = open_store(rig->owner->pid);
	unsigned char *views[2];

	view_two_of_many(rig, views);
	peer_quit(rig->owner);
	check_le(store_resident(store), 256 * KIB);
	expect_filled(views[0], 100000);
	expect_filled(views[1], 100);
}

Scenario(views, a_peer_frees_the_rest_of_a_killed_owner, ALLOCATED)
{
	int store = open_store(rig->owner->pid);
	const struct store_header *header = memfd_map(store, 0, sizeof(*header));
	unsigned char *views[2];

	view_two_of_many(rig, views);
	struct target *late = filled(rig, MIB);
	check_ok(outcome(rig->queue, p2prma_put(rig->queue, late->remote, 0, nullptr, 0)));
	store_free_unviewed(store, header);
	check_le(64 * MIB, store_resident(store));
	peer_kill(rig->owner);
	store_free_unviewed(store, header);
	check_le(store_resident(store), MIB);
	expect_filled(views[0], 100000);
	expect_filled(views[1], 100);
	int status = p2prma_remote_map(late->remote, PATIENCE_MS, &(void *){});
	check(status == -ECONNRESET || status == -EHOSTUNREACH);
}

static void fork_child(struct peer *self, void *unused)
{
	pid_t child = fork();

	if (!child)
		_exit(0);
	check(child > 0);
}

Scenario(views, but_not_of_one_whose_child_may_share_it, ALLOCATED)
{
	int store = open_store(rig->owner->pid);

	peer_call(rig->owner, fork_child, filled(rig, MIB));
	peer_kill(rig->owner);
	store_free_unviewed(store, memfd_map(store, 0, sizeof(struct store_header)));
	check_le(MIB, store_resident(store));
}
