/* SPDX-License-Identifier: BSD-3-Clause */
/* No call is a cancellation point: a pending pthread_cancel waits until the thread is back in its own code. */
#include "harness.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

constexpr size_t LENGTH = 3 * MIB;

static thread_local const char *current_call;

static void enter(const char *call)
{
	int state;

	current_call = call;
	pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, &state);
	if (state != PTHREAD_CANCEL_DISABLE)
		fail("a call before %s enabled cancellation", call);
}

static void leave(void)
{
	int state;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
	if (state != PTHREAD_CANCEL_ENABLE)
		fail("%s left cancellation disabled", current_call);
	current_call = nullptr;
}

/* Cancellation is enabled for the call alone, so the rest of the test may do as it likes. */
#define exposed(call)                                                                                                  \
	({                                                                                                             \
		enter(#call);                                                                                          \
		auto result_ = (call);                                                                                 \
		leave();                                                                                               \
		result_;                                                                                               \
	})

static void note_cancellation(void *)
{
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr);
	if (current_call)
		fail("the thread was cancelled inside %s", current_call);
}

struct job {
	void (*body)(struct rig *);
	struct rig *rig;
	bool cancelled_later;
	pthread_t thread;
};

static void *run_job(void *argument)
{
	const struct job *job = argument;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr);
	if (!job->cancelled_later)
		pthread_cancel(pthread_self());
	pthread_cleanup_push(note_cancellation, nullptr);
	job->body(job->rig);
	pthread_cleanup_pop(false);
	pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, nullptr);
	pthread_testcancel();
	return nullptr;
}

static void start(struct job *job)
{
	check_ok(pthread_create(&job->thread, nullptr, run_job, job));
}

/* The request must still have been pending at the end, and the context must work. */
static void finish(struct job *job)
{
	struct rig *rig = job->rig;
	void *result;

	check_ok(pthread_join(job->thread, &result));
	check(result == PTHREAD_CANCELED);
	struct target *target = target_open(rig, 8, READ_WRITE);
	check_ok(outcome(rig->queue, p2prma_put_signal(rig->queue, target->remote, 0, "alive", 5, 1)));
	target_expect(target, 0, "alive", 5);
}

static void run_cancelled(struct rig *rig, void (*body)(struct rig *))
{
	struct job job = {.body = body, .rig = rig};

	start(&job);
	finish(&job);
}

static void use_a_queue(p2prma_queue *queue, p2prma_remote *remote, uint64_t *local)
{
	p2prma_op message = {
		.action = P2PRMA_PUT, .remote = remote, .notice = "!", .notice_length = 1, .cookie = local};
	p2prma_completion completion;

	check(exposed(p2prma_queue_fd(queue)) >= 0);
	for (size_t size = 8; size <= LENGTH / 2; size *= 32) {
		check_ok(exposed(p2prma_put(queue, remote, 0, local, size)));
		check_ok(exposed(p2prma_fence(queue)));
		check_ok(exposed(p2prma_get(queue, remote, 0, local, size)));
		check_ok(exposed(p2prma_flush(queue, PATIENCE_MS)));
		check_ok(exposed(p2prma_put_signal(queue, remote, 0, local, size, 1)));
		check_ok(exposed(p2prma_get_signal(queue, remote, LENGTH / 2, local + LENGTH / 16, size, 1)));
		check_ok(exposed(p2prma_flush(queue, PATIENCE_MS)));
	}
	check_ok(exposed(p2prma_fetch_add(queue, remote, 0, 1, local)));
	check_ok(exposed(p2prma_compare_swap(queue, remote, 8, 0, 1, local + 1)));
	check_eq(exposed(p2prma_submit(queue, &message, 1)), 1);
	check_eq(exposed(p2prma_queue_poll(queue, &completion, 1, PATIENCE_MS)), 1);
	check_ok(completion.status);
	check_ok(exposed(p2prma_flush(queue, PATIENCE_MS)));
	check_eq(exposed(p2prma_queue_poll(queue, &completion, 1, 5)), 0);
}

static void be_an_origin(struct rig *rig)
{
	struct target *target = target_open_in(rig->owner, rig->memory, LENGTH, READ_WRITE, nullptr);
	char text[1024];
	p2prma_handle handle;
	p2prma_remote *remote;
	p2prma_queue *queue;
	void *view;

	check_ok(exposed(p2prma_handle_format(&target->handle, text, sizeof(text))));
	check_ok(exposed(p2prma_handle_parse(text, &handle)));
	check(exposed(p2prma_handle_describe(&handle, text, sizeof(text))) > 0);
	check_ok(exposed(p2prma_remote_import(rig->context, &handle, &remote)));
	check_eq(exposed(p2prma_remote_length(remote)), LENGTH);
	for (int connects_first = 0; connects_first < 2; connects_first++) {
		check_ok(exposed(p2prma_queue_open(rig->context, &queue)));
		if (connects_first)
			check_ok(exposed(p2prma_remote_connect(queue, remote, PATIENCE_MS, nullptr)));
		use_a_queue(queue, remote, scratch(LENGTH));
		check_ok(exposed(p2prma_put(queue, remote, 0, "last", 4)));
		check_ok(exposed(p2prma_queue_close(queue)));
	}
	bool mappable = on_path("shm") && rig->memory == ALLOCATED;
	check_eq(exposed(p2prma_remote_map(remote, PATIENCE_MS, &view)), mappable ? 0 : -EOPNOTSUPP);
	check_ok(target_release(target));
	check_eq(exposed(outcome(rig->queue, p2prma_put(rig->queue, remote, 0, text, sizeof(text)))), -ESTALE);
	check_contains(exposed(p2prma_last_error()), "released");
	(void)exposed((p2prma_remote_release(remote), 0));
}

Scenario(cancellation, at_an_origin, ANY_MEMORY)
{
	run_cancelled(rig, be_an_origin);
}

static void act_as_origin(struct peer *self, void *handle)
{
	p2prma_remote *remote = remote_import(self->context, handle);

	for (int connection = 0; connection < 3; connection++) {
		p2prma_queue *queue = queue_open(self->context);

		for (int i = 0; i < 20; i++)
			check_ok(outcome(queue, p2prma_fetch_add(queue, remote, 0, 1, nullptr)));
		check_ok(perform(queue, (p2prma_op){.action = P2PRMA_PUT,
						    .remote = remote,
						    .signal_add = 1,
						    .notice = "!",
						    .notice_length = 1}));
		check_ok(p2prma_queue_close(queue));
	}
}

static void be_an_owner(struct rig *rig)
{
	p2prma_context *context = rig->context;
	void *pages = mmap(nullptr, LENGTH, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	unsigned flags = READ_WRITE | (rig->memory == SHARED_PAGES ? P2PRMA_SHARE_PAGES : 0);
	p2prma_region *region, *slice;
	p2prma_notice notice;
	p2prma_handle handle;

	if (rig->memory == ALLOCATED)
		check_ok(exposed(p2prma_region_alloc(context, LENGTH, flags, &region)));
	else
		check_ok(exposed(p2prma_region_register(context, pages, LENGTH, flags, &region)));
	check_eq(exposed(p2prma_region_kind(region)), P2PRMA_MEMORY_HOST);
	check_ok(exposed(p2prma_region_advise(region, 0, LENGTH, P2PRMA_PREFETCH, P2PRMA_HOST)));
	check_ok(exposed(p2prma_region_slice(region, 0, 8, READ_WRITE, &slice)));
	check_ok(exposed(p2prma_region_export(slice, &handle)));
	check(exposed(p2prma_notice_fd(context)) >= 0);
	check_eq(exposed(p2prma_signal_wait(slice, 1, 5)), -ETIMEDOUT);
	check_eq(exposed(p2prma_notice_receive(context, &notice, 1, 5)), 0);

	/* So this thread accepts connections, serves them and sees them end. */
	peer_start(rig->owner, act_as_origin, &handle);
	for (int64_t deadline = now_ms() + PATIENCE_MS; exposed(p2prma_signal_read(slice)) < 2;) {
		check_ok(exposed(p2prma_progress(context)));
		check_le(now_ms(), deadline);
	}
	check_ok(exposed(p2prma_signal_wait(slice, 3, PATIENCE_MS)));
	for (int i = 0; i < 3; i++)
		check_eq(exposed(p2prma_notice_receive(context, &notice, 1, PATIENCE_MS)), 1);
	peer_finish(rig->owner, &handle);
	check_eq(*(uint64_t *)exposed(p2prma_region_data(slice)), 60);
	check_ok(exposed(p2prma_region_release(slice)));
	check_ok(exposed(p2prma_region_release(region)));
}

Scenario(cancellation, at_an_owner, ANY_MEMORY)
{
	run_cancelled(rig, be_an_owner);
}

static void open_log_and_close(struct rig *rig)
{
	int log = memfd_create("log", MFD_CLOEXEC), standard_error = dup(STDERR_FILENO);
	struct target mine = {.memory = rig->memory, .length = LENGTH, .rights = READ_WRITE};
	struct peer *doomed = peer_spawn(ASLEEP, nullptr);
	p2prma_context *context;
	char text[4096];

	check(log >= 0 && standard_error >= 0);
	check(exposed(p2prma_version()));
	check_eq(exposed(p2prma_context_open("nonsense=1", &context)), -EINVAL);
	snprintf(text, sizeof(text), "log=debug paths=%s %s", test_path(), on_path("verbs") ? "" : "interface=lo");
	check_eq(dup2(log, STDERR_FILENO), STDERR_FILENO);
	check_ok(exposed(p2prma_context_open(text, &context)));
	check(exposed(p2prma_context_describe(context, text, sizeof(text))) > 0);
	check(exposed(p2prma_context_counters(context, nullptr, 0)) > 0);

	p2prma_queue *queue = queue_open(context);
	struct target *lost = target_open_in(doomed, REGISTERED, 8, READ_WRITE, context);
	check_ok(exposed(p2prma_remote_connect(queue, lost->remote, PATIENCE_MS, nullptr)));
	peer_stop(doomed);
	check_ok(exposed(p2prma_put_signal(queue, lost->remote, 0, nullptr, 0, 0)));
	check_ok(exposed(p2prma_fetch_add(queue, lost->remote, 0, 1, nullptr)));
	check_eq(exposed(p2prma_flush(queue, 5)), -ETIMEDOUT);
	peer_kill(doomed);
	check_eq(exposed(p2prma_flush(queue, PATIENCE_MS)), -ECONNRESET);

	/* The close has a region, connections both ways and work under way to see to. */
	target_create(context, &mine);
	check_ok(exposed(p2prma_put(queue, remote_import(context, &mine.handle), 0, scratch(LENGTH), LENGTH)));
	check_ok(exposed(p2prma_context_close(context)));
	check_eq(dup2(standard_error, STDERR_FILENO), STDERR_FILENO);
	check(lseek(log, 0, SEEK_END) > 0);
}

Scenario(cancellation, from_open_to_close_with_a_log, BOTH_MEMORIES)
{
	run_cancelled(rig, open_log_and_close);
}

static struct target own, *stopped;
static atomic_int waiting_thread;

static void wait_for_signal(struct rig *rig)
{
	waiting_thread = gettid();
	check_ok(exposed(p2prma_signal_wait(own.region, 1, -1)));
}

static void wait_for_notice(struct rig *rig)
{
	waiting_thread = gettid();
	check_eq(exposed(p2prma_notice_receive(rig->context, &(p2prma_notice){}, 1, -1)), 1);
}

static void wait_for_flush(struct rig *rig)
{
	p2prma_queue *queue = queue_open(rig->context);

	check_ok(p2prma_fetch_add(queue, stopped->remote, 0, 1, nullptr));
	waiting_thread = gettid();
	check_ok(exposed(p2prma_flush(queue, -1)));
}

static bool is_asleep(pid_t thread)
{
	char path[64], state;

	snprintf(path, sizeof(path), "/proc/self/task/%d/stat", thread);
	FILE *status = fopen(path, "re");
	check(status && fscanf(status, "%*s %*s %c", &state) == 1);
	fclose(status);
	return state == 'S';
}

Scenario(cancellation, of_threads_that_are_asleep_in_a_wait, 0)
{
	struct job jobs[] = {{.body = wait_for_signal, .rig = rig, .cancelled_later = true},
			     {.body = wait_for_notice, .rig = rig, .cancelled_later = true},
			     {.body = wait_for_flush, .rig = rig, .cancelled_later = true}};

	own = (struct target){.memory = REGISTERED};
	target_create(rig->context, &own);
	stopped = target_open(rig, 8, READ_WRITE);
	peer_stop(rig->owner);
	for (size_t i = 0; i < COUNT_OF(jobs); i++) {
		waiting_thread = 0;
		start(&jobs[i]);
		for (int64_t deadline = now_ms() + PATIENCE_MS; !waiting_thread || !is_asleep(waiting_thread);
		     usleep(1000))
			check_le(now_ms(), deadline);
		check_ok(pthread_cancel(jobs[i].thread));
	}
	peer_resume(rig->owner);
	check_ok(perform(rig->queue, (p2prma_op){.action = P2PRMA_PUT,
						 .remote = remote_import(rig->context, &own.handle),
						 .signal_add = 1,
						 .notice = "!",
						 .notice_length = 1}));
	for (size_t i = 0; i < COUNT_OF(jobs); i++)
		finish(&jobs[i]);
}
