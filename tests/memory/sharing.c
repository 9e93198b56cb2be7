/* SPDX-License-Identifier: BSD-3-Clause */
/* What P2PRMA_SHARE_PAGES leaves of a buffer's mapping. Here the test's own process is the owner. */
#include "inspect.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/mempolicy.h>
#include <linux/seccomp.h>
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

static p2prma_region *share(struct rig *rig, void *data, size_t length)
{
	p2prma_region *region;

	check_ok(p2prma_region_register(rig->context, data, length, READ_WRITE | P2PRMA_SHARE_PAGES, &region));
	return region;
}

static int open_userfaults(void)
{
	int fd = (int)syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY);

	if (fd < 0)
		skip("it needs userfaultfd");
	check_ok(ioctl(fd, UFFDIO_API, &(struct uffdio_api){.api = UFFD_API}));
	return fd;
}

Scenario(sharing, leaves_no_mappings_behind, 0)
{
	constexpr size_t count = 300;
	constexpr size_t length = 100000;
	unsigned char *untouched = map_anonymous(count * length), *large = map_anonymous(32 * MIB);
	p2prma_region *regions[2 * count];

	close(open_userfaults());
	check_ok(p2prma_region_release(share(rig, large + 5000, 5 * MIB)));
	size_t before = count_lines("/proc/self/maps", "");
	for (size_t i = 0; i < count; i++) {
		regions[i] = share(rig, untouched + i * length, length);
		regions[count + i] = share(rig, memset(scratch(length / 2), 1, length / 2), length / 2);
	}
	check_le(before + 3 * count, count_lines("/proc/self/maps", ""));
	for (size_t i = 0; i < 2 * count; i++)
		check_ok(p2prma_region_release(regions[i * 7 % (2 * count)]));
	for (size_t i = 1; i < 6; i++)
		check_ok(p2prma_region_release(share(rig, large + i * (5 * MIB + 9000), 4 * MIB)));
	check_le(count_lines("/proc/self/maps", ""), before + 3);
}

static int policy_at(void *address)
{
	int policy = -1;

	check_ok(syscall(SYS_get_mempolicy, &policy, nullptr, 0, address, MPOL_F_ADDR));
	return policy;
}

constexpr size_t PART = 256 * KIB;
static const struct {
	int advice;
	char flag[4];
} advised[] = {{MADV_DONTDUMP, " dd"},
	       {MADV_HUGEPAGE, " hg"},
	       {MADV_NOHUGEPAGE, " nh"},
	       {MADV_DONTFORK, " dc"},
	       {MADV_RANDOM, " rr"}};
enum { LOCKED = COUNT_OF(advised), LOCKED_ON_FAULT, BOUND, PLAIN, PARTS };

/* Gives each part of a buffer one setting. */
static void set_parts(unsigned char *data)
{
	for (size_t part = 0; part < COUNT_OF(advised); part++)
		if (madvise(data + part * PART, PART, advised[part].advice))
			skip("the kernel has no transparent huge pages");
	check_ok(mlock(data + LOCKED * PART, PART));
	check_ok(mlock2(data + LOCKED_ON_FAULT * PART, PART, MLOCK_ONFAULT));
	if (syscall(SYS_mbind, data + BOUND * PART, PART, MPOL_BIND, &(unsigned long){1}, 64, 0))
		skip("it can't set a NUMA policy");
}

static void expect_parts(unsigned char *data, bool shared)
{
	for (size_t offset = 0; offset < PARTS * PART; offset += PART / 2) {
		size_t part = offset / PART;

		check_eq(has_flag(data + offset, " sh"), shared);
		for (size_t i = 0; i < COUNT_OF(advised); i++)
			check_eq(has_flag(data + offset, advised[i].flag), part == i);
		check_eq(has_flag(data + offset, " lo"), part == LOCKED || part == LOCKED_ON_FAULT);
		check_eq(has_flag(data + offset, " lf"), part == LOCKED_ON_FAULT);
		check_eq(policy_at(data + offset), part == BOUND ? MPOL_BIND : MPOL_DEFAULT);
	}
	check_eq(proc_bytes("/proc/self/status", "VmLck:"), 2 * PART);
	check_bytes(data, pattern(PARTS * PART, 1), PARTS * PART);
}

static void check_settings(struct rig *rig)
{
	/* The second pass has the first one's offsets, and sets its parts only once they are shared. */
	for (int late = 0; late < 2; late++) {
		unsigned char *data = map_anonymous(PARTS * PART);

		fill_pattern(data, PARTS * PART, 1);
		if (!late)
			set_parts(data);
		p2prma_region *region = share(rig, data, PARTS * PART);
		for (size_t offset = 0; late && offset < PARTS * PART; offset += PAGE)
			check_eq(policy_at(data + offset), MPOL_DEFAULT);
		if (late)
			set_parts(data);
		expect_parts(data, true);
		check_ok(p2prma_region_release(region));
		expect_parts(data, false);
		check_ok(munmap(data, PARTS * PART));
	}
}

Scenario(sharing, settings_hold_while_shared_and_afterwards, 0)
{
	check_settings(rig);
}

Scenario(sharing, settings_hold_where_userfaultfd_is_forbidden, 0)
{
	struct sock_filter filter[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_userfaultfd, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};

	check_ok(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT_OF(filter), filter}))
		skip("it needs seccomp");
	check_settings(rig);
}

Scenario(sharing, huge_pages_come_back, 0)
{
	constexpr size_t length = 32 * MIB;
	unsigned char *data = map_anonymous(length);

	madvise(data, length, MADV_HUGEPAGE);
	memset(data, 1, length);
	if (proc_bytes("/proc/self/smaps_rollup", "AnonHugePages:") < length - 2 * MIB)
		skip("the kernel gave no huge pages");
	check_ok(p2prma_region_release(share(rig, data + 5 * PAGE, length - 9 * PAGE)));
	check_le(length / 2, proc_bytes("/proc/self/smaps_rollup", "AnonHugePages:"));
}

Scenario(sharing, a_fork_commits_nothing_and_wipes_what_it_should, 0)
{
	unsigned char *sparse = map_anonymous(64 * MIB), *secret = map_anonymous(PAGE);
	int store = open_store(getpid()), status;

	check_ok(madvise(secret, PAGE, MADV_WIPEONFORK));
	*secret = sparse[40 * MIB + 5] = 1;
	share(rig, sparse, 64 * MIB);
	share(rig, secret, PAGE);
	/* The second child must not see what only the first should. */
	for (int value = 1; value >= 0; value--) {
		sparse[40 * MIB + 5] = value;
		pid_t child = fork();
		if (!child)
			_exit(*secret || sparse[40 * MIB + 5] != value);
		check_eq(waitpid(child, &status, 0), child);
		check_ok(status);
	}
	check(has_flag(sparse, " sh"));
	check_le(store_resident(store), 8 * MIB);
}

struct reader {
	const volatile unsigned char *data;
	atomic_bool done;
};

static void *read_until_done(void *argument)
{
	struct reader *reader = argument;

	for (size_t page = 0; !reader->done; page = (page + 1) % 4)
		check_eq(reader->data[page * PAGE], 7);
	return nullptr;
}

Scenario(sharing, a_thread_may_read_while_the_pages_move, 0)
{
	unsigned char *data = memset(map_anonymous(4 * PAGE), 7, 4 * PAGE);
	struct reader reader = {.data = data};
	pthread_t thread;

	check_ok(pthread_create(&thread, nullptr, read_until_done, &reader));
	for (size_t left = scaled(3000); left; left--)
		check_ok(p2prma_region_release(share(rig, data, 4 * PAGE)));
	reader.done = true;
	check_ok(pthread_join(thread, nullptr));
}

struct move {
	struct rig *rig;
	unsigned char *data;
};

static void *share_two_pages(void *argument)
{
	struct move *move = argument;

	return share(move->rig, move->data, 2 * PAGE);
}

static void connect_add_and_leave(struct peer *self, void *handle)
{
	for (int i = 0; i < 2; i++) {
		p2prma_queue *queue = queue_open(self->context);

		check_ok(outcome(queue, p2prma_fetch_add(queue, remote_import(self->context, handle), 0, 1, nullptr)));
		check_ok(p2prma_queue_close(queue));
	}
}

/* The move stops at its second page, until that page's fault is let go. */
Scenario(sharing, peers_connect_and_are_served_during_a_move, 0)
{
	struct target word = {.memory = REGISTERED, .length = 8, .rights = READ_WRITE};
	struct move move = {rig, map_anonymous(2 * PAGE)};
	struct uffdio_register watch = {.range = {(uintptr_t)move.data, 2 * PAGE},
					.mode = UFFDIO_REGISTER_MODE_MISSING};
	struct uffd_msg fault;
	int userfaults = open_userfaults();
	pthread_t thread;

	target_create(rig->context, &word);
	*move.data = 1;
	check_ok(ioctl(userfaults, UFFDIO_REGISTER, &watch));
	check_ok(pthread_create(&thread, nullptr, share_two_pages, &move));
	check_eq(read(userfaults, &fault, sizeof(fault)), sizeof(fault));
	peer_call(rig->owner, connect_add_and_leave, &word.handle);
	close(userfaults);
	check_ok(pthread_join(thread, nullptr));
	check(has_flag(move.data, " sh"));
	check_eq(*(uint64_t *)word.data, 2);
}
