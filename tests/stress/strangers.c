/* SPDX-License-Identifier: BSD-3-Clause */
/* Bad bytes at the socket of an owner that the test started, where loopback is the only network. */
#include "base/wire.h"
#include "insides.h"
#include "stress.h"

#include <poll.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define LENGTH (64 * KIB)
/* Silent callers get no longer than this. */
#define IMPATIENT "timeout=1"
#define UNCHANGED .resident = MIB, .heap = 24 * KIB, .mappings = 4

/* An owner, and an honest origin that is connected to it. */
struct scene {
	struct rig rig;
	struct target *target;
	struct handle fields;
	struct hello hello;
	struct footprint before;
};

static void work_honestly(struct scene *scene, p2prma_queue *queue)
{
	uint64_t signal = target_signal(scene->target);

	check_ok(outcome(queue, p2prma_put_signal(queue, scene->target->remote, 0, &signal, sizeof(signal), 1)));
	check_eq(target_signal(scene->target), signal + 1);
	target_expect(scene->target, 0, &signal, sizeof(signal));
}

static struct scene scene_open(const char *owner_options)
{
	isolate_network();
	allow_descriptors(2048);
	struct scene scene = {.rig = {.memory = REGISTERED, .owner = peer_spawn(ASLEEP, owner_options)}};

	scene.rig.context = context_open(NULL);
	scene.rig.queue = queue_open(scene.rig.context);
	scene.target = target_open(&scene.rig, LENGTH, READ_WRITE);
	check_ok(handle_decode(&scene.target->handle, &scene.fields));
	hello_prove(&scene.hello, &scene.fields.contact.identity);
	work_honestly(&scene, scene.rig.queue);
	scene.before = footprint_of(scene.rig.owner);
	return scene;
}

/* Nothing is left of the callers, only `admitted` of whom got a session, and old and new peers work. */
static void scene_close(struct scene *scene, size_t admitted)
{
	await_footprint(scene->rig.owner, scene->before, UNCHANGED);
	check_eq(peer_counter(scene->rig.owner, "connections.accepted"), 1 + admitted);
	work_honestly(scene, scene->rig.queue);
	work_honestly(scene, queue_open(scene->rig.context));
	check_ok(p2prma_context_close(scene->rig.context));
}

static int call_owner(const struct scene *scene)
{
	struct sockaddr_un local = {.sun_family = AF_UNIX};
	struct sockaddr_in loopback = {AF_INET, htons(scene->fields.contact.tcp_port), {htonl(INADDR_LOOPBACK)}, {0}};
	int fd = socket(on_path("shm") ? AF_UNIX : AF_INET, SOCK_STREAM, 0);

	check(fd >= 0);
	uuid_format(&scene->fields.contact.identity, stpcpy(local.sun_path + 1, "p2prma-"));
	if (on_path("shm"))
		check_ok(connect(fd, (struct sockaddr *)&local,
				 offsetof(struct sockaddr_un, sun_path) + 1 + strlen(local.sun_path + 1)));
	else
		check_ok(connect(fd, (struct sockaddr *)&loopback, sizeof(loopback)));
	return fd;
}

/* The owner may hang up before the last of it. */
static void say(int fd, const void *bytes, size_t length)
{
	check(send(fd, bytes, length, MSG_NOSIGNAL) >= 0 || errno == EPIPE || errno == ECONNRESET);
}

static int call_and_say(const struct scene *scene, const void *bytes, size_t length)
{
	int fd = call_owner(scene);

	say(fd, bytes, length);
	return fd;
}

/* 0 once the owner has hung up. Descriptors come only with bytes, so who hears none gets no memfd. */
static size_t hear(int fd, void *bytes, size_t length)
{
	check_eq(poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, PATIENCE_MS), 1);
	ssize_t got = recv(fd, bytes, length, 0);
	check(got >= 0 || errno == ECONNRESET);
	return MAX(got, 0);
}

static void expect_dropped_unanswered(int fd)
{
	check_eq(hear(fd, &(char){0}, 1), 0);
	close(fd);
}

/* A caller that knows the secret. On shm it has rings for its requests, and its socket is for doorbells. */
struct insider {
	int fd, rings_fd;
};

static struct insider call_with_secret(const struct scene *scene)
{
	struct insider insider = {call_and_say(scene, &scene->hello, sizeof(scene->hello)), -1};
	uint32_t welcome[1];
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(2 * sizeof(int))];
	struct msghdr message = {.msg_iov = &(struct iovec){welcome, sizeof(welcome)},
				 .msg_iovlen = 1,
				 .msg_control = control,
				 .msg_controllen = CMSG_LEN(sizeof(int))};

	check_le(sizeof(*welcome), recvmsg(insider.fd, &message, 0));
	check_eq(*welcome, WELCOME_MAGIC);
	const struct cmsghdr *passed = CMSG_FIRSTHDR(&message);
	check_eq(passed != NULL, on_path("shm"));
	if (passed) {
		memcpy(&insider.rings_fd, CMSG_DATA(passed), sizeof(int));
		check(hear(insider.fd, control, sizeof(control))); /* The rest, once there is a session. */
	}
	return insider;
}

static void send_as_requests(struct insider insider, const void *bytes, size_t length)
{
	if (!on_path("shm")) {
		say(insider.fd, bytes, length);
	} else if (length) {
		check_ok(rings_send(insider.rings_fd, bytes, length));
		say(insider.fd, "", 1);
	}
}

/* Returns once the owner has read it all, and hung up too. */
static void hang_up(struct insider insider)
{
	char replies[4 * KIB];

	shutdown(insider.fd, SHUT_WR);
	while (hear(insider.fd, replies, sizeof(replies)))
		;
	close(insider.fd);
	if (on_path("shm"))
		close(insider.rings_fd);
}

Standalone(strangers, random_bytes_and_http_are_dropped_unanswered)
{
	static const char http[] = "GET / HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n";
	struct scene scene = scene_open(NULL);
	unsigned char *noise = pattern(2 * LENGTH, 1);
	uint64_t random = 1;

	expect_dropped_unanswered(call_and_say(&scene, http, strlen(http)));
	for (size_t i = 0; i < scaled(400); i++) {
		size_t length = sizeof(struct hello) + random_below(&random, i % 2 ? 64 : LENGTH);

		expect_dropped_unanswered(call_and_say(&scene, noise + random_below(&random, LENGTH / 2), length));
		work_honestly(&scene, scene.rig.queue);
	}
	scene_close(&scene, 0);
}

Standalone(strangers, a_hello_with_any_bit_wrong_gets_nothing)
{
	struct scene scene = scene_open(NULL);

	for (size_t bit = 0; bit < 8 * offsetof(struct hello, origin); bit++) {
		struct hello hello = scene.hello;

		((unsigned char *)&hello)[bit / 8] ^= 1 << bit % 8;
		expect_dropped_unanswered(call_and_say(&scene, &hello, sizeof(hello)));
	}
	hang_up(call_with_secret(&scene));
	scene_close(&scene, 1);
}

Standalone(strangers, a_thousand_silent_or_stammering_callers_are_dropped_while_peers_work)
{
	struct scene scene = scene_open(IMPATIENT);
	int callers[1000];
	size_t newcomers = 0;

	for (size_t i = 0; i < COUNT_OF(callers); i++) {
		/* Every other one says some of a true hello. */
		callers[i] = call_and_say(&scene, &scene.hello, i % 2 ? i / 2 % sizeof(scene.hello) : 0);
		if (i % 100 != 99)
			continue;
		p2prma_queue *newcomer = queue_open(scene.rig.context);
		work_honestly(&scene, newcomer);
		check_ok(p2prma_queue_close(newcomer));
		newcomers++;
		work_honestly(&scene, scene.rig.queue);
		struct footprint now = footprint_of(scene.rig.owner);
		check_le(now.descriptors - scene.before.descriptors, 150);
		check_le(now.heap - scene.before.heap, 128 * KIB);
	}
	for (size_t i = 0; i < COUNT_OF(callers); i++)
		expect_dropped_unanswered(callers[i]);
	scene_close(&scene, newcomers);
}

Standalone(strangers, a_full_backlog_only_delays_a_peer)
{
	struct scene scene = scene_open(NULL);
	p2prma_queue *queues[6];
	FILE *limit = fopen("/proc/sys/net/core/somaxconn", "we"); /* That of the test's own network. */

	if (!limit || fputs("2", limit) < 0 || fclose(limit))
		skip("a network namespace's somaxconn can't be set here");
	struct peer *owner = peer_spawn(ASLEEP, NULL);
	struct target *target = target_open_in(owner, REGISTERED, 8, READ_WRITE, scene.rig.context);
	peer_stop(owner);
	for (size_t i = 0; i < COUNT_OF(queues); i++) {
		queues[i] = queue_open(scene.rig.context);
		check_ok(p2prma_put_signal(queues[i], target->remote, 0, NULL, 0, 1));
		check_eq(p2prma_flush(queues[i], 0), -ETIMEDOUT);
	}
	peer_resume(owner);
	for (size_t i = 0; i < COUNT_OF(queues); i++)
		check_ok(p2prma_flush(queues[i], PATIENCE_MS));
	check_eq(target_signal(target), COUNT_OF(queues));
	scene_close(&scene, 0);
}

static void allow_many_descriptors(struct peer *self, void *unused)
{
	allow_descriptors(1024);
}

static void leave_one_descriptor(struct peer *self, void *unused)
{
	struct rlimit limit;
	int lowest = dup(STDOUT_FILENO);

	close(lowest);
	check_ok(getrlimit(RLIMIT_NOFILE, &limit));
	limit.rlim_cur = lowest + 1;
	check_ok(setrlimit(RLIMIT_NOFILE, &limit));
}

Standalone(strangers, one_that_took_the_last_descriptor_gives_way_only_to_another)
{
	struct scene scene = scene_open(NULL);

	peer_call(scene.rig.owner, leave_one_descriptor, &(int){0});
	int first = call_owner(&scene), second = call_owner(&scene);
	expect_dropped_unanswered(first);
	work_honestly(&scene, scene.rig.queue); /* So the owner has finished accepting. */
	peer_call(scene.rig.owner, allow_many_descriptors, &(int){0});
	say(second, &scene.hello, sizeof(scene.hello));
	check(hear(second, &(char){0}, 1));
	close(second);
	scene_close(&scene, 1);
}

Standalone(strangers, noise_after_a_true_hello_ends_that_connection_alone)
{
	struct scene scene = scene_open(NULL);
	size_t count = scaled(200);
	unsigned char *noise = scratch(LENGTH);

	for (size_t i = 0; i < count; i++) {
		struct insider insider = call_with_secret(&scene);

		fill_pattern(noise, LENGTH, i);
		if (on_path("shm") && i % 3 == 1)
			check_ok(rings_scribble(insider.rings_fd, noise, LENGTH));
		else if (i % 3 == 2)
			say(insider.fd, noise, LENGTH);
		else
			send_as_requests(insider, noise, LENGTH);
		hang_up(insider);
	}
	target_expect(scene.target, 8, scratch(LENGTH), LENGTH - 8);
	scene_close(&scene, count);
}

struct [[gnu::packed]] message {
	struct request request;
	struct request_region region;
	char data[64];
};

static struct message put_of_ones(const struct target *target, size_t offset, bool streamed)
{
	struct handle fields;

	check_ok(handle_decode(&target->handle, &fields));
	struct message message = {
		.request = {P2PRMA_PUT, REQUEST_REGION | (streamed ? REQUEST_STREAM : 0), .width = sizeof(message.data),
			    offset},
		.region = {fields.key, fields.slot},
	};
	memset(message.data, 1, sizeof(message.data));
	return message;
}

Standalone(strangers, half_a_request_holds_up_nobody)
{
	struct scene scene = scene_open(NULL);
	struct target *doomed = target_open(&scene.rig, LENGTH, READ_WRITE);
	/* A record runs only once it is whole. A stream's bytes may land as they come. */
	struct message halves[] = {put_of_ones(doomed, 0, false), put_of_ones(doomed, KIB, true)};
	struct message whole = put_of_ones(doomed, 2 * KIB, false);
	struct insider insiders[2 * sizeof(whole)], thorough = call_with_secret(&scene);
	unsigned char *contents = scratch(LENGTH);

	for (size_t i = 0; i < COUNT_OF(insiders); i++) {
		insiders[i] = call_with_secret(&scene);
		send_as_requests(insiders[i], &halves[i % 2], i / 2);
	}
	send_as_requests(thorough, &whole, sizeof(whole));
	hang_up(thorough);
	memcpy(contents + 2 * KIB, whole.data, sizeof(whole.data));
	work_honestly(&scene, scene.rig.queue);
	check_ok(target_release(doomed));
	target_read(doomed, KIB, contents + KIB, sizeof(whole.data));
	/* Most finish their request, too late. */
	for (size_t i = 0; i < COUNT_OF(insiders); i++) {
		send_as_requests(insiders[i], (char *)&halves[i % 2] + i / 2, i % 3 ? sizeof(whole) - i / 2 : 0);
		hang_up(insiders[i]);
	}
	target_expect(doomed, 0, contents, LENGTH);
	/* A context keeps the lock of each connection that it has had at one time, for the next. */
	scene.before.heap += COUNT_OF(insiders) * 192;
	scene_close(&scene, COUNT_OF(insiders) + 1);
}
