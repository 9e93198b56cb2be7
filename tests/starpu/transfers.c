/* SPDX-License-Identifier: BSD-3-Clause */
/* The StarPU example's transfer layer, between processes. Each test runs with the layer's thread, and without. */
#include "harness.h"
#include "transfer.h"

#include <ftw.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

constexpr int RANKS_MAX = 3;
constexpr size_t IN_NOTICE_MAX = 4080;
constexpr size_t LARGE = 100'000;
constexpr int WINDOW = 1024;
constexpr int PENDING = 1;
constexpr uint64_t MARKER_TAG = UINT64_MAX;

static struct job {
	pthread_barrier_t everybody, first_two;
	p2prma_handle handles[RANKS_MAX];
} *job;
static int my_rank, other_rank, rank_count;
static bool is_open;

/* StarPU 1.3 leaks a few bytes for each handle that something had to queue for. */
const char *__lsan_default_suppressions(void)
{
	return "leak:libstarpu";
}

const char *__lsan_default_options(void)
{
	return "print_suppressions=0";
}

static void allgather(const p2prma_handle *mine, p2prma_handle *all)
{
	job->handles[my_rank] = *mine;
	pthread_barrier_wait(&job->everybody);
	memcpy(all, job->handles, rank_count * sizeof(*all));
}

static void meet(void)
{
	pthread_barrier_wait(&job->first_two);
}

static unsigned yield_core(void *)
{
	sched_yield();
	return 0;
}

static void close_layer(int expected_status)
{
	is_open = false;
	check_eq(transfer_close(), expected_status);
}

[[noreturn]] static void be_rank(bool has_thread, void (*body)(void))
{
	struct starpu_conf conf;

	check_ok(prctl(PR_SET_PDEATHSIG, SIGKILL));
	other_rank = !my_rank;
	/* Ranks that calibrated under one name would read each other's half-written files. */
	setenv("STARPU_HOSTNAME", (char[]){'0' + my_rank, 0}, true);
	starpu_conf_init(&conf);
	conf.ncpus = 2;
	conf.reserve_ncpus = has_thread;
	conf.ncuda = conf.nopencl = conf.catch_signals = 0;
	check_ok(transfer_open(rank_count, allgather, &conf));
	is_open = true;
	starpu_idle_hook_register(yield_core, nullptr);
	check(strcmp(transfer_path(other_rank), test_path()) == 0);
	pthread_barrier_wait(&job->everybody);
	body();
	if (is_open)
		close_layer(0);
	exit_cleanly();
}

static void init_barrier(pthread_barrier_t *barrier, int count)
{
	pthread_barrierattr_t shared;

	check_ok(pthread_barrierattr_init(&shared));
	check_ok(pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED));
	check_ok(pthread_barrier_init(barrier, &shared, count));
}

static int remove_entry(const char *path, const struct stat *, int, struct FTW *)
{
	return remove(path);
}

/* A rank may end by SIGKILL. */
static void run_ranks(int count, void (*body)(void))
{
	char home[] = "/tmp/p2prma-starpu-XXXXXX";
	pid_t pids[RANKS_MAX];

	p2prma_context_close(context_open(nullptr)); /* It skips the test where the path is missing. */
	check(mkdtemp(home));
	setenv("STARPU_HOME", home, true);
	setenv("STARPU_SILENT", "1", true);
	setenv("STARPU_WORKERS_NOBIND", "1", true);
	setenv("HWLOC_SYNTHETIC", "core:2 pu:1", true); /* Finding the real machine takes longer than a test. */
	setenv("P2PRMA_PATHS", test_path(), true);
	if (!on_path("verbs"))
		setenv("P2PRMA_INTERFACE", "lo", true);
	job = mmap(nullptr, sizeof(*job), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	check(job != MAP_FAILED);
	rank_count = count;
	for (int has_thread = 0; has_thread < 2; has_thread++) {
		init_barrier(&job->everybody, count);
		init_barrier(&job->first_two, 2);
		for (my_rank = 0; my_rank < count; my_rank++)
			if (!(pids[my_rank] = fork()))
				be_rank(has_thread, body);
		for (int rank = 0, status; rank < count; rank++) {
			check_eq(waitpid(pids[rank], &status, 0), pids[rank]);
			check(status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
		}
	}
	check_ok(nftw(home, remove_entry, 8, FTW_DEPTH | FTW_PHYS));
}

struct buffer {
	starpu_data_handle_t handle;
	unsigned char *bytes;
	size_t size;
	bool is_from_starpu;
	atomic_int status;
};

/* It starts with the pattern of that seed. An odd seed gets memory from StarPU's allocator, which peers can map. */
static struct buffer *buffer_open(size_t size, uint64_t seed)
{
	struct buffer *buffer = malloc(sizeof(*buffer));

	*buffer = (struct buffer){.size = size, .is_from_starpu = seed % 2, .status = PENDING};
	if (buffer->is_from_starpu)
		check_ok(starpu_malloc((void **)&buffer->bytes, size));
	else
		buffer->bytes = malloc(size);
	fill_pattern(buffer->bytes, size, seed);
	return buffer;
}

static struct buffer *vector_open(size_t size, uint64_t seed)
{
	struct buffer *buffer = buffer_open(size, seed);

	starpu_vector_data_register(&buffer->handle, STARPU_MAIN_RAM, (uintptr_t)buffer->bytes, size, 1);
	return buffer;
}

static void note_status(void *argument, int status)
{
	check_eq(atomic_exchange(&((struct buffer *)argument)->status, status), PENDING);
}

static struct buffer *send_to(int rank, uint64_t tag, struct buffer *buffer)
{
	check_ok(transfer_send(buffer->handle, rank, tag, note_status, buffer));
	return buffer;
}

static struct buffer *receive_from(int rank, uint64_t tag, struct buffer *buffer)
{
	check_ok(transfer_receive(buffer->handle, rank, tag, note_status, buffer));
	return buffer;
}

/* Waits for its transfer, checks how that ended, and frees it. Returns a copy of its bytes. */
static unsigned char *expect_status(struct buffer *buffer, int status)
{
	starpu_data_unregister(buffer->handle);
	check_eq(buffer->status, status);

	unsigned char *copy = memcpy(scratch(buffer->size), buffer->bytes, buffer->size);
	if (buffer->is_from_starpu)
		starpu_free(buffer->bytes);
	else
		free(buffer->bytes);
	free(buffer);
	return copy;
}

static void expect_pattern(struct buffer *buffer, uint64_t seed)
{
	size_t size = buffer->size;

	check_bytes(expect_status(buffer, 0), pattern(size, seed), size);
}

/* Afterwards the other of the first two ranks has seen every message that `from` has made so far. */
static void pass_marker(int from)
{
	expect_status((my_rank == from ? send_to : receive_from)(other_rank, MARKER_TAG, vector_open(1, 0)), 0);
}

/* Rank 0 sends, and rank 1 receives. */
static struct buffer *begin(uint64_t tag, struct buffer *buffer)
{
	return (my_rank == 0 ? send_to : receive_from)(other_rank, tag, buffer);
}

static void meet_in_callback(void *, int)
{
	meet();
}

static struct crossing {
	struct buffer *blocker, *buffer;
} crossing;

/* The layer then starts both before it looks for messages again, and the first holds it until the other rank is there.
 */
static void begin_both_in_callback(void *, int)
{
	check_ok(transfer_send(crossing.blocker->handle, other_rank, MARKER_TAG, meet_in_callback, nullptr));
	begin(7, crossing.buffer);
}

enum order { SEND_FIRST, RECEIVE_FIRST, CROSSED, ORDERS };

static struct buffer *begin_in_order(enum order order, struct buffer *buffer)
{
	if (order == CROSSED) {
		struct buffer *trigger = vector_open(1, 0);

		crossing = (struct crossing){vector_open(1, 0), buffer};
		check_ok(transfer_send(trigger->handle, other_rank, MARKER_TAG, begin_both_in_callback, nullptr));
		expect_status(trigger, PENDING);
		expect_status(crossing.blocker, PENDING);
		for (int i = 0; i < 2; i++)
			expect_status(receive_from(other_rank, MARKER_TAG, vector_open(1, 0)), 0);
		return buffer;
	}
	int first = order == SEND_FIRST ? 0 : 1;
	if (my_rank == first)
		begin(7, buffer);
	pass_marker(first);
	return my_rank == first ? buffer : begin(7, buffer);
}

static void move_vectors(enum order order)
{
	static const size_t sizes[] = {1, IN_NOTICE_MAX, IN_NOTICE_MAX + 1, LARGE, LARGE + 1, MIB + 3};

	for (size_t i = 0; i < COUNT_OF(sizes); i++)
		expect_pattern(begin_in_order(order, vector_open(sizes[i], i + 100 * my_rank)), i);
}

/* A matrix moves in place, and a block packs itself. The ranks pad their rows differently. */
static void move_rows(enum order order, bool as_block, size_t width)
{
	size_t rows = 12, strides[] = {width + 5, width + 9}, stride = strides[my_rank], size = rows * stride;
	struct buffer *buffer = buffer_open(size, 2 * my_rank + 1);
	uintptr_t address = (uintptr_t)buffer->bytes;
	unsigned char *expected = pattern(size, 2 * my_rank + 1), *sent = pattern(rows * strides[0], 1);

	if (as_block)
		starpu_block_data_register(&buffer->handle, STARPU_MAIN_RAM, address, stride, 4 * stride, width, 4, 3,
					   1);
	else
		starpu_matrix_data_register(&buffer->handle, STARPU_MAIN_RAM, address, stride, width, rows, 1);
	for (size_t row = 0; row < rows; row++)
		memcpy(expected + row * stride, sent + row * strides[0], width);
	check_bytes(expect_status(begin_in_order(order, buffer), 0), expected, size);
}

static void move_into_memory_that_starpu_allocates(enum order order)
{
	struct buffer *buffer = my_rank == 0 ? vector_open(LARGE, 2) : buffer_open(LARGE, 4);

	if (my_rank == 1)
		starpu_vector_data_register(&buffer->handle, -1, 0, LARGE, 1);
	begin_in_order(order, buffer);
	check_ok(starpu_data_acquire(buffer->handle, STARPU_R));
	memmove(buffer->bytes, starpu_data_get_local_ptr(buffer->handle), LARGE);
	starpu_data_release(buffer->handle);
	expect_pattern(buffer, 2);
}

static void move_every_kind(void)
{
	for (enum order order = 0; order < ORDERS; order++) {
		move_vectors(order);
		for (int as_block = 0; as_block < 2; as_block++) {
			move_rows(order, as_block, 10);
			move_rows(order, as_block, 3000);
		}
		move_into_memory_that_starpu_allocates(order);

		struct buffer *nothing = buffer_open(1, 0);
		starpu_void_data_register(&nothing->handle);
		expect_status(begin_in_order(order, nothing), 0);
	}

	struct buffer *sent = send_to(my_rank, 1, vector_open(LARGE, 1));
	expect_pattern(receive_from(my_rank, 1, vector_open(LARGE, 3)), 1);
	expect_pattern(sent, 1);
}

Standalone(starpu, data_arrives_whichever_side_is_first)
{
	run_ranks(2, move_every_kind);
}

static void share_one_tag(void)
{
	struct buffer *buffers[40];

	for (int first = 0; first < 3; first++) {
		uint64_t random = first + 1;

		if (first == other_rank)
			pass_marker(first);
		for (size_t i = 0; i < COUNT_OF(buffers); i++)
			buffers[i] =
				begin(7, vector_open(random_below(&random, 2) ? 9000 + i : 1 + i, i + 100 * my_rank));
		if (first == my_rank)
			pass_marker(first);
		for (size_t i = 0; i < COUNT_OF(buffers); i++)
			expect_pattern(buffers[i], i);
	}
}

Standalone(starpu, transfers_with_one_tag_match_in_order)
{
	run_ranks(2, share_one_tag);
}

static void hold_layer(void *, int)
{
	meet();
	meet();
}

/* At first the receiver takes no notices, so its inbox fills. Then it takes them, but has no receives for them. */
static void flood(void)
{
	static struct buffer *buffers[WINDOW + 100];

	if (my_rank == 1) {
		struct buffer *blocker = vector_open(1, 0);

		check_ok(transfer_send(blocker->handle, 0, MARKER_TAG, hold_layer, nullptr));
		expect_status(blocker, PENDING);
	} else {
		meet();
		for (size_t i = 0; i < COUNT_OF(buffers); i++)
			buffers[i] = begin(i % 3, vector_open(1000, i));
		while (buffers[WINDOW - 1]->status == PENDING)
			sched_yield();
		meet();
		pass_marker(1);
	}
	pass_marker(0);
	for (size_t i = WINDOW; i < COUNT_OF(buffers) && my_rank == 0; i++)
		check_eq(buffers[i]->status, PENDING);
	meet();
	for (size_t i = 0; i < COUNT_OF(buffers) && my_rank == 1; i++)
		buffers[i] = begin(i % 3, vector_open(1000, 0));
	for (size_t i = 0; i < COUNT_OF(buffers); i++)
		expect_pattern(buffers[i], i);

	/* With credit again, a small send ends before its receive has begun. */
	pass_marker(1);
	if (my_rank == 0)
		expect_status(begin(0, vector_open(1, 0)), 0);
	meet();
}

Standalone(starpu, a_slow_receiver_holds_back_its_sender)
{
	run_ranks(2, flood);
}

/* Rank 0 has one of each kind waiting on rank 1 when `end_it` runs. */
static void expect_failure(void (*end_it)(void), int status)
{
	struct buffer *buffers[] = {
		send_to(1, 1, vector_open(LARGE, 1)),
		receive_from(1, 2, vector_open(LARGE, 1)),
		receive_from(1, 3, vector_open(1, 1)),
	};

	pass_marker(0);
	end_it();
	for (size_t i = 0; i < COUNT_OF(buffers); i++)
		expect_status(buffers[i], status);
	expect_status(send_to(1, 4, vector_open(1, 0)), status);
	check_eq(transfer_wait_all(), status);
}

static void lose_a_rank(void)
{
	if (my_rank == 1) {
		pass_marker(0);
		meet();
		raise(SIGKILL);
	} else if (my_rank == 2) {
		expect_pattern(receive_from(0, 5, vector_open(LARGE, 1)), 3);
	} else {
		expect_failure(meet, -ECONNRESET);
		expect_status(send_to(2, 5, vector_open(LARGE, 3)), 0);
		close_layer(-ECONNRESET);
	}
}

Standalone(starpu, a_death_fails_that_rank_s_transfers_alone)
{
	run_ranks(3, lose_a_rank);
}

static void close_early(void)
{
	if (my_rank == 1) {
		pass_marker(0);
		meet();
		expect_status(send_to(0, 9, vector_open(100, 9)), 0);
		close_layer(0);
		meet();
	} else {
		expect_failure(meet, -EPIPE);
		meet();
		expect_pattern(receive_from(1, 9, vector_open(100, 0)), 9);
		close_layer(-EPIPE);
	}
}

Standalone(starpu, what_a_rank_sent_outlasts_it)
{
	run_ranks(2, close_early);
}

static void abandon_rank_1(void)
{
	meet();
	check_ok(transfer_abandon(1));
}

static void give_up(void)
{
	if (my_rank == 1) {
		struct buffer *waiting = receive_from(0, 8, vector_open(1, 0));
		struct buffer *blocker = vector_open(1, 0);

		pass_marker(0);
		check_ok(transfer_send(blocker->handle, 0, MARKER_TAG, hold_layer, nullptr));
		expect_status(blocker, PENDING);
		expect_status(waiting, -EPIPE);
		close_layer(-EPIPE);
	} else {
		expect_failure(abandon_rank_1, -ECANCELED);
		close_layer(-ECANCELED);
		meet();
	}
}

Standalone(starpu, a_rank_that_hangs_can_be_abandoned)
{
	run_ranks(2, give_up);
}

static size_t mismatched_sizes[2];
static enum order mismatched_order;

static void mismatch(void)
{
	struct buffer *buffer = vector_open(mismatched_sizes[my_rank], 1 + 2 * my_rank);
	size_t size = buffer->size;

	check_eq(transfer_send(buffer->handle, 2, 0, nullptr, nullptr), -EINVAL);
	check_eq(transfer_receive(buffer->handle, -1, 0, nullptr, nullptr), -EINVAL);
	check_eq(transfer_abandon(2), -EINVAL);

	/* The second to be ready finds out. A small send has ended by then. */
	bool is_first = my_rank == (mismatched_order == SEND_FIRST ? 0 : 1);
	int status = !is_first ? -EMSGSIZE : my_rank == 0 && size <= IN_NOTICE_MAX ? 0 : -EPIPE;
	check_bytes(expect_status(begin_in_order(mismatched_order, buffer), status), pattern(size, 1 + 2 * my_rank),
		    size);
	close_layer(status);
}

static void run_mismatch(enum order order, size_t sent, size_t received)
{
	mismatched_order = order;
	mismatched_sizes[0] = sent;
	mismatched_sizes[1] = received;
	run_ranks(2, mismatch);
}

Standalone(starpu, unequal_sizes_fail_and_move_nothing)
{
	run_mismatch(SEND_FIRST, 100, 99);
	run_mismatch(SEND_FIRST, LARGE + 1, LARGE);
	run_mismatch(RECEIVE_FIRST, 100, LARGE);
}
