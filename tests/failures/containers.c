/* SPDX-License-Identifier: BSD-3-Clause */
/* Peers of one host that are confined as containers and batch systems confine them. None needs a setting. */
#include "failures.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

static struct peer *spawn_confined(void (*confine)(void *), void *argument)
{
	return peer_spawn_prepared(ASLEEP, NULL, confine, argument);
}

/* With each other, and each way with a peer that is not confined. */
static void expect_confined_peers_to_work(void (*confine)(void *), void *first, void *second)
{
	struct peer *one = spawn_confined(confine, first), *other = spawn_confined(confine, second);
	struct peer *outsider = peer_spawn(ASLEEP, NULL);

	exchange(one, other, test_path());
	exchange(other, one, test_path());
	exchange(one, outsider, test_path());
	exchange(outsider, one, test_path());
}

/* For every thread of the process. */
static void deny_call(unsigned number, unsigned error)
{
	struct sock_filter filter[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};

	if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
	    syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC,
		    &(struct sock_fprog){COUNT_OF(filter), filter}))
		skip("the kernel has no seccomp filters");
	check(syscall(number, 0, 0, 0, 0, 0, 0) == -1 && errno == (int)error);
}

static void deny_process_vm(void *error)
{
	deny_call(SYS_process_vm_readv, *(int *)error);
	deny_call(SYS_process_vm_writev, *(int *)error);
}

Standalone(containers, seccomp_denies_process_vm_from_the_start)
{
	expect_confined_peers_to_work(deny_process_vm, &(int){EPERM}, &(int){ENOSYS});
}

static void deny_process_vm_now(struct peer *self, void *error)
{
	deny_process_vm(error);
}

Scenario(containers, seccomp_denies_process_vm_after_connecting, REGISTERED | SHARED_PAGES)
{
	struct peer *origin = peer_spawn(ASLEEP, NULL);
	struct target *target = target_open(rig, EXCHANGE_LENGTH, READ_WRITE);

	exchange_with(origin, target, test_path());
	peer_call(origin, deny_process_vm_now, &(int){EPERM});
	exchange_with(origin, target, test_path());
	check_eq(peer_counter(origin, "connections.made"), 1);
}

static void deny_membarrier(void *error)
{
	deny_call(SYS_membarrier, *(int *)error);
}

Standalone(containers, seccomp_denies_membarrier)
{
	expect_confined_peers_to_work(deny_membarrier, &(int){EPERM}, &(int){ENOSYS});
}

static void contain(void *more_namespaces)
{
	become_pid_1(*(int *)more_namespaces);
}

/* Both are forks of one process, so a copy aimed at the owner's ids would land in the origin itself. */
Standalone(containers, both_peers_are_pid_1)
{
	expect_confined_peers_to_work(contain, &(int){0}, &(int){0});
}

Standalone(containers, both_peers_are_pid_1_in_user_namespaces_of_their_own)
{
	expect_confined_peers_to_work(contain, &(int){CLONE_NEWUSER | CLONE_NEWIPC}, &(int){CLONE_NEWUSER});
}

static void change_user(void *user)
{
	become_user(*(uid_t *)user);
}

Standalone(containers, the_peers_belong_to_different_users)
{
	expect_confined_peers_to_work(change_user, &(uid_t){60001}, &(uid_t){60002});
}

static void spoil_dev_shm(void *missing)
{
	enter_namespaces(CLONE_NEWNS);
	if (*(bool *)missing)
		mount_tmpfs("/dev", NULL);
	else
		mount_tmpfs("/dev/shm", "size=1,nr_inodes=1");
	check(open("/dev/shm/file", O_CREAT | O_WRONLY, 0600) < 0);
	check_eq(errno, *(bool *)missing ? ENOENT : ENOSPC);
}

Standalone(containers, dev_shm_is_full_or_missing)
{
	expect_confined_peers_to_work(spoil_dev_shm, &(bool){false}, &(bool){true});
}

static void deny_new_rings(struct peer *self, void *unused)
{
	deny_call(SYS_memfd_create, EPERM);
}

Standalone(containers, a_fall_from_shm_to_tcp_is_a_warning_once)
{
	int log = log_open();
	struct peer *origin = peer_spawn_prepared(ASLEEP, "paths=shm,tcp interface=lo", log_to, &log);

	for (int i = 0; i < 2; i++) {
		struct peer *owner = peer_spawn(ASLEEP, "paths=shm,tcp interface=lo");
		struct target *target = target_open_in(owner, REGISTERED, EXCHANGE_LENGTH, READ_WRITE, NULL);

		peer_call(owner, deny_new_rings, &i);
		exchange_with(origin, target, "tcp");
		expect_logged(log, "fell from shm to tcp", 1);
	}
}
