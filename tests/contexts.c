/* SPDX-License-Identifier: BSD-3-Clause */
/* Options, descriptions, waits, and what a forked child inherits. */
#include "harness.h"

#include <glob.h>
#include <netinet/in.h>
#include <sched.h>
#include <signal.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

static void expect_refused(const char *options, const char *culprit)
{
	p2prma_context *context;

	if (p2prma_context_open(options, &context) != -EINVAL)
		fail("\"%s\" did not give -EINVAL", options);
	check_contains(p2prma_last_error(), culprit);
}

/* The path by which a context with these options reaches an owner that offers shm and tcp. */
static const char *path_with(const char *options, struct target *target)
{
	p2prma_context *context;
	const char *path;

	check_ok(p2prma_context_open(options, &context));
	check_ok(p2prma_remote_connect(queue_open(context), remote_import(context, &target->handle), PATIENCE_MS,
				       &path));
	check_ok(p2prma_context_close(context));
	return path;
}

static struct target *target_on_both_paths(void)
{
	setenv("P2PRMA_INTERFACE", "lo", 1);
	return target_open_in(peer_spawn(ASLEEP, "paths=shm,tcp"), REGISTERED, 8, READ_WRITE, NULL);
}

Standalone(options, mistakes_are_named)
{
	static const char *const cases[][2] = {
		{"colour=red", "colour"},
		{"paths=shm pahts=tcp", "pahts"},
		{"paths=shm,pigeon", "pigeon"},
		{"paths=", "paths"},
		{"paths", "paths"},
		{"port=65536", "65536"},
		{"port=-1", "-1"},
		{"port=80x", "80x"},
		{"port=9-7", "9-7"},
		{"port=0-7", "0-7"},
		{"port=7-", "7-"},
		{"port=7-65536", "7-65536"},
		{"interface=lo,", "interface"},
		{"interface=10.4.0.0/33", "10.4.0.0/33"},
		{"interface=10.4.0/24", "10.4.0/24"},
		{"interface=a_name_that_is_too_long", "a_name_that_is_too_long"},
		{"interface=a,b,c,d,e,f,g,h,i,j,k,l,m,n,o,p,lo", "longer than 16"},
		{"interface=nonesuch0,nonesuch1", "nonesuch0"},
		{"interface=2001:db8:dead::/48", "2001:db8:dead::"},
		{"advertise=gateway", "gateway"},
		{"advertise=0.0.0.0", "0.0.0.0"},
		{"advertise=192.0.2.1:0", "port \"0\""},
		{"advertise=[2001:db8::1", "[2001:db8::1"},
		{"advertise=[2001:db8::1]7", "[2001:db8::1]7"},
		{"advertise=192.0.2.1:7,192.0.2.2:8", "same port"},
		{"advertise=2001:db8::1,2001:db8::2,2001:db8::3", "no room"},
		{"service_cpus=3-1", "3-1"},
		{"service_cpus=0,x", "\"x\""},
		{"service_cpus=100000", "100000"},
		{"timeout=soon", "soon"},
		{"timeout=99999999999999999999", "timeout"},
		{"log=loud", "loud"},
		{"verbs_depth=7", "verbs_depth"},
		{"paths=tcp interface=nonesuch0", "nonesuch0"},
	};

	for (size_t i = 0; i < COUNT_OF(cases); i++)
		expect_refused(cases[i][0], cases[i][1]);
	expect_refused(memset(scratch(10001), 'x', 10000), "longer");
	setenv("P2PRMA_PATHS", "pigeon", 1);
	expect_refused(NULL, "pigeon");
}

Standalone(options, the_environment_gives_defaults)
{
	struct target *target = target_on_both_paths();

	check_contains(path_with(NULL, target), "shm");
	check_contains(path_with("", target), "shm");
	setenv("P2PRMA_PATHS", "tcp", 1);
	check_contains(path_with(NULL, target), "tcp");
	check_contains(path_with("timeout=5 log=off", target), "tcp");
	check_contains(path_with("paths=shm", target), "shm");
}

Standalone(options, pasted_text_means_the_same)
{
	static const char *const spellings[] = {"  paths=tcp  ", "log=off\tpaths=tcp\r\n", "\xef\xbb\xbfpaths=tcp",
						"PATHS=TCP"};
	struct target *target = target_on_both_paths();

	for (size_t i = 0; i < COUNT_OF(spellings); i++)
		check_contains(path_with(spellings[i], target), "tcp");
}

Standalone(options, service_cpus_places_the_service_thread_alone)
{
	p2prma_context *context;
	cpu_set_t mine, before;
	char options[32];
	glob_t threads;
	int cpu = sched_getcpu(), placed = 0;

	check_ok(sched_getaffinity(0, sizeof(before), &before));
	if (CPU_COUNT(&before) < 2)
		skip("needs two CPUs");
	snprintf(options, sizeof(options), "service_cpus=%d", cpu);
	check_ok(p2prma_context_open(options, &context));
	check_ok(glob("/proc/self/task/*", 0, nullptr, &threads));
	for (size_t i = 0; i < threads.gl_pathc; i++) {
		cpu_set_t its;

		check_ok(sched_getaffinity((pid_t)strtol(basename(threads.gl_pathv[i]), nullptr, 10), sizeof(its),
					   &its));
		placed += CPU_COUNT(&its) == 1 && CPU_ISSET(cpu, &its);
	}
	globfree(&threads);
	check_eq(placed, 1);
	check_ok(sched_getaffinity(0, sizeof(mine), &mine));
	check(CPU_EQUAL(&mine, &before));
	check_ok(p2prma_context_close(context));
}

Standalone(options, the_port_is_the_one_asked_for)
{
	struct sockaddr_in address = {AF_INET, htons(4791), {htonl(INADDR_LOOPBACK)}, {0}};
	p2prma_context *second;

	isolate_network();
	p2prma_context *context = context_open("paths=tcp port=4791");
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	check(fd >= 0 && !connect(fd, (struct sockaddr *)&address, sizeof(address)));
	check(p2prma_context_open("paths=tcp port=4791", &second) < 0);
	check_contains(p2prma_last_error(), "4791");
	check_ok(p2prma_context_close(context));
}

static const char *handle_with(const char *options)
{
	struct target mine = {.memory = REGISTERED};
	char *text = scratch(KIB);

	target_create(context_open(options), &mine);
	check(p2prma_handle_describe(&mine.handle, text, KIB) > 0);
	return text;
}

Standalone(options, each_context_takes_the_next_free_port_of_a_range)
{
	p2prma_context *fourth;

	isolate_network();
	check_contains(handle_with("paths=tcp port=4792"), "tcp port: 4792\n");
	check_contains(handle_with("paths=tcp port=4791-4793"), "tcp port: 4791\n");
	check_contains(handle_with("paths=tcp port=4791-4793 interface=lo"), "tcp port: 4793\n");
	check_error(p2prma_context_open("paths=shm,tcp port=4791-4793", &fourth), EADDRINUSE);
	check_contains(p2prma_last_error(), "ports 4791-4793");
}

Standalone(options, a_word_replaces_the_environments_whole_list)
{
	isolate_network();
	setenv("P2PRMA_ADVERTISE", " 192.0.2.1:7000 , [2001:DB8::1]:7000\r\n", 1);
	check_contains(handle_with("paths=tcp"), "tcp\naddress: 192.0.2.1\naddress: 2001:db8::1\ntcp port: 7000\n");
	check_contains(handle_with("paths=tcp port=4791 advertise=2001:db8::2"),
		       "tcp\naddress: 2001:db8::2\ntcp port: 4791\n");
	unsetenv("P2PRMA_ADVERTISE");
	setenv("P2PRMA_INTERFACE", "lo", 1);
	check_contains(handle_with("paths=tcp interface=nonesuch0,127.0.0.0/8"), "tcp\naddress: 127.0.0.1\ntcp port");
}

Standalone(options, verbs_alone_needs_a_device)
{
	p2prma_context *context;
	int opened;

	isolate_network();
	plant_error();
	if (!(opened = p2prma_context_open("paths=verbs", &context)))
		skip("an RDMA device is visible in every network namespace");
	check_eq(opened, -ENODEV);
	check(error_is_new());
}

Scenario(contexts, descriptions_and_counters_are_cut_to_fit, 0)
{
	char whole[4096], part[12];
	p2prma_counter counters[2] = {[1].value = 77};
	int length = p2prma_context_describe(rig->context, whole, sizeof(whole));

	check_eq(length, strlen(whole));
	check_contains(whole, test_path());
	check_contains(whole, ": ");
	check_eq(p2prma_context_describe(rig->context, NULL, 0), length);
	check_eq(p2prma_context_describe(rig->context, part, sizeof(part)), length);
	check_eq(strlen(part), sizeof(part) - 1);
	check_bytes(part, whole, sizeof(part) - 1);

	check(p2prma_context_counters(rig->context, counters, 1) > 1);
	check(counters[0].name[0]);
	check_eq(counters[1].value, 77);
}

Standalone(contexts, null_objects_and_the_version)
{
	check_ok(p2prma_context_close(NULL));
	check_ok(p2prma_queue_close(NULL));
	check_ok(p2prma_region_release(NULL));
	p2prma_remote_release(NULL);
	check(!strcmp(p2prma_version(), PROJECT_VERSION));
}

static volatile sig_atomic_t interruptions;

static void count_interruption(int number)
{
	interruptions++;
}

Scenario(contexts, waits_last_their_time_despite_interruptions, 0)
{
	struct target mine = {.memory = REGISTERED};
	p2prma_completion completion;
	p2prma_notice notice;

	target_create(rig->context, &mine);
	check_ok(sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_interruption}, NULL));
	check_ok(setitimer(ITIMER_REAL, &(struct itimerval){{0, 2000}, {0, 2000}}, NULL));
	for (int timeout_ms = 0; timeout_ms <= 40; timeout_ms += 40) {
		int64_t start = now_ms();

		check_ok(p2prma_signal_wait(mine.region, 0, timeout_ms));
		check_ok(p2prma_flush(rig->queue, timeout_ms));
		check_error(p2prma_signal_wait(mine.region, 1, timeout_ms), ETIMEDOUT);
		check_eq(p2prma_notice_receive(rig->context, &notice, 1, timeout_ms), 0);
		check_eq(p2prma_queue_poll(rig->queue, &completion, 1, timeout_ms), 0);
		check_le(3 * timeout_ms, now_ms() - start);
	}
	check_ok(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL));
	check(interruptions > 0);
}

Scenario(contexts, inherited_objects_are_inert_in_a_forked_child, BOTH_MEMORIES)
{
	struct target *target = target_open(rig, 8, READ_WRITE),
		      mine = {.memory = rig->memory, .length = 8, .rights = READ_WRITE};
	p2prma_region *region;
	int status;

	target_create(rig->context, &mine);
	check_ok(outcome(rig->queue, p2prma_put(rig->queue, target->remote, 0, "a", 1)));
	pid_t child = fork();
	if (!child) {
		check_error(p2prma_put(rig->queue, target->remote, 0, "x", 1), EINVAL);
		check_error(p2prma_flush(rig->queue, 0), EINVAL);
		check_error(p2prma_region_alloc(rig->context, 8, 0, &region), EINVAL);
		p2prma_region_release(mine.region);
		p2prma_remote_release(target->remote);
		p2prma_context_close(rig->context);

		p2prma_context *context = context_open(NULL);
		check_ok(p2prma_put(queue_open(context), remote_import(context, &mine.handle), 0, "child", 6));
		check_ok(p2prma_context_close(context));
		_exit(0);
	}
	check_eq(waitpid(child, &status, 0), child);
	check_ok(status);
	check_bytes(mine.data, "child", 6);
	check_ok(outcome(rig->queue, p2prma_put(rig->queue, target->remote, 1, "b", 1)));
	target_expect(target, 0, "ab", 3);
}
