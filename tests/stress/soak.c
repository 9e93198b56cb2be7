/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * Threads in several origins do random operations against a model, while the test revokes regions and kills owners and
 * origins. TEST_SEED picks the choices (the timing is the machine's), and TEST_SOAK_SECONDS says for how long.
 *
 * Each thread has cells of its own in every region, so it knows what they hold. All share a tally, and the signal.
 */
#include "harness.h"
#include "model.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

#define OWNERS 3
#define PLACES (2 * OWNERS)
#define ORIGINS 2
#define THREADS 2
#define CELLS 4
#define CELL (48 * KIB)
#define TALLY_AT ((size_t)ORIGINS * THREADS * CELLS * CELL)
#define LENGTH (TALLY_AT + sizeof(uint64_t))
#define LIVES_MAX 50000
/* The harness gives a body a deadline, so a long soak is several runs. */
#define ROUND_SECONDS 60

enum fate { SAFE, REVOKED, KILLED };

/* One region, from its birth until it has gone. */
struct life {
	struct target target;
	_Atomic enum fate fate; /* Set before it is met, and `gone` after. */
	atomic_bool gone;
	_Atomic uint64_t tried, succeeded; /* Additions to the tally and the signal. */
};

/* Shared by all the processes. */
static struct board {
	_Atomic size_t places[PLACES], life_count;
	_Atomic uint64_t verified, stale, lost; /* Operations. */
	atomic_bool stopping;
	struct life lives[LIVES_MAX];
} *board;

/* ---- Origins ---- */

/* A thread's view of a place. */
struct view {
	struct life *life;
	p2prma_remote *remote;
	bool failed; /* What its cells hold is no longer known. */
	unsigned char shadow[CELLS * CELL];
};

struct pending {
	struct view *view;
	p2prma_op op;
	bool was_gone, awaited;
	int status;
	_Alignas(8) unsigned char local[CELL], previous[CELL], due_local[CELL], due_previous[CELL];
};

struct worker {
	pthread_t thread;
	p2prma_context *context;
	p2prma_queue *queue;
	uint64_t random;
	size_t first_byte;
	size_t first_life; /* Earlier ones hold the writes of a thread that was killed. */
	struct view views[PLACES];
	struct pending pending[CELLS + 1];
};

static struct worker workers[THREADS];
static uint64_t round_seed;
static unsigned round_seconds;

static uint64_t below(struct worker *worker, uint64_t limit)
{
	return random_below(&worker->random, limit);
}

static void refresh_views(struct worker *worker)
{
	for (size_t place = 0; place < PLACES; place++) {
		struct view *view = &worker->views[place];
		size_t newest = board->places[place];

		/* It lingers on old ones, so that stale handles are used. */
		if (newest < worker->first_life || view->life == &board->lives[newest] ||
		    (view->life && below(worker, 2)))
			continue;
		p2prma_remote_release(view->remote);
		memset(view, 0, sizeof(*view));
		view->life = &board->lives[newest];
		view->remote = remote_import(worker->context, &view->life->target.handle);
	}
}

static void plan_in_cell(struct worker *worker, struct pending *pending, size_t cell)
{
	static const unsigned actions[] = {P2PRMA_PUT, P2PRMA_PUT,  P2PRMA_GET, P2PRMA_GET,
					   P2PRMA_GET, P2PRMA_SWAP, P2PRMA_ADD, P2PRMA_XOR};
	p2prma_op op = {.action = actions[below(worker, COUNT_OF(actions))],
			.rows = below(worker, 4) ? 1 : 1 + below(worker, 8),
			.local = pending->due_local};

	if (op.action >= P2PRMA_LOAD) {
		op.type = P2PRMA_U64;
		op.previous = below(worker, 2) ? pending->due_previous : NULL;
	}
	size_t size = element_size(op.type), stride = CELL / op.rows / size;
	op.count = 1 + below(worker, MAX(stride >> below(worker, 4) * 3, 1));
	op.remote_stride = stride * size;
	op.offset = cell * CELL + below(worker, stride - op.count + 1) * size;
	fill_pattern(pending->local, extent(&op, 0), random_next(&worker->random));
	memcpy(pending->due_local, pending->local, extent(&op, 0));
	model_apply(&op, pending->view->shadow);
	op.offset += worker->first_byte;
	op.local = pending->local;
	op.previous = op.previous ? pending->previous : NULL;
	pending->op = op;
}

static void plan_tally(struct pending *pending)
{
	memcpy(pending->due_local, memcpy(pending->local, &(uint64_t){1}, sizeof(uint64_t)), sizeof(uint64_t));
	pending->op = (p2prma_op){.action = P2PRMA_ADD,
				  .type = P2PRMA_U64,
				  .offset = TALLY_AT,
				  .count = 1,
				  .local = pending->local,
				  .signal_add = 1};
	pending->view->life->tried++;
}

static void post(struct worker *worker, struct pending *pending, bool with_cookie)
{
	p2prma_op *op = &pending->op;

	op->remote = pending->view->remote;
	op->cookie = with_cookie ? pending : NULL;
	pending->awaited = with_cookie;
	pending->was_gone = pending->view->life->gone;
	if (with_cookie || op->rows > 1 || op->action >= P2PRMA_LOAD)
		check_eq(p2prma_submit(worker->queue, op, 1), 1);
	else if (op->action == P2PRMA_PUT)
		check_ok(p2prma_put(worker->queue, op->remote, op->offset, op->local, op->count));
	else
		check_ok(p2prma_get(worker->queue, op->remote, op->offset, op->local, op->count));
}

static void judge(struct pending *pending)
{
	struct life *life = pending->view->life;
	int status = pending->status;

	check(!pending->awaited);
	if (status) {
		bool stale = status == -ESTALE || status == -ECANCELED;
		bool lost = status == -ECONNRESET || status == -EHOSTUNREACH;

		if (!(stale && life->fate != SAFE) && !(lost && life->fate == KILLED))
			fail("action %u gave %d, though its region's fate is %d: %s", pending->op.action, status,
			     life->fate, p2prma_last_error());
		pending->view->failed = true;
		board->stale += status == -ESTALE;
		board->lost += lost;
		return;
	}
	check(!pending->was_gone);
	life->succeeded += pending->op.signal_add;
	if (pending->view->failed)
		return;
	check_bytes(pending->local, pending->due_local, extent(&pending->op, 0));
	if (pending->op.previous)
		check_bytes(pending->previous, pending->due_previous, extent(&pending->op, 0));
	board->verified++;
}

/* Only operations on the first place may lack a cookie or signal, so that the flush's result is about that place. */
static void run_batch(struct worker *worker)
{
	struct view *first = &worker->views[below(worker, PLACES)];
	struct pending *end = worker->pending;
	p2prma_completion completions[CELLS + 2];

	if (!first->life) {
		usleep(1000);
		return;
	}
	for (size_t cell = below(worker, CELLS); cell <= CELLS - below(worker, 2); cell++, end++) {
		struct view *other = &worker->views[below(worker, PLACES)];

		end->view = cell < CELLS && other->life && below(worker, 2) ? other : first;
		if (cell < CELLS)
			plan_in_cell(worker, end, cell);
		else
			plan_tally(end);
		post(worker, end, end->view != first || !below(worker, 3));
	}
	int flushed = p2prma_flush(worker->queue, PATIENCE_MS);
	check(flushed != -ETIMEDOUT);
	for (struct pending *pending = worker->pending; pending < end; pending++)
		pending->status = flushed;
	for (int left = p2prma_queue_poll(worker->queue, completions, COUNT_OF(completions), 0); left--;) {
		struct pending *pending = completions[left].cookie;

		check(pending && pending->awaited);
		pending->awaited = false;
		pending->status = completions[left].status;
	}
	for (struct pending *pending = worker->pending; pending < end; pending++)
		judge(pending);
}

static void *work(void *argument)
{
	struct worker *worker = argument;

	while (!board->stopping) {
		worker->queue = queue_open(worker->context);
		for (size_t left = below(worker, 2000); left && !board->stopping; left--) {
			refresh_views(worker);
			run_batch(worker);
		}
		check_ok(p2prma_queue_close(worker->queue));
	}
	return NULL;
}

struct orders {
	size_t origin, first_life;
	uint64_t seed;
};

static void start_workers(struct peer *self, void *argument)
{
	const struct orders *orders = argument;

	for (size_t i = 0; i < THREADS; i++) {
		workers[i].context = self->context;
		workers[i].random = orders->seed + i;
		workers[i].first_byte = (orders->origin * THREADS + i) * CELLS * CELL;
		workers[i].first_life = orders->first_life;
		check_ok(pthread_create(&workers[i].thread, NULL, work, &workers[i]));
	}
}

static void join_workers(struct peer *self, void *argument)
{
	for (size_t i = 0; i < THREADS; i++)
		check_ok(pthread_join(workers[i].thread, NULL));
}

/* ---- Owners ---- */

static void give_birth(struct peer *self, void *target)
{
	target_create(self->context, target);
}

/* Each addition happened at most once, and at least once if it succeeded; a signal never came before its data. */
static void audit(struct peer *self, void *argument)
{
	struct life *life = &board->lives[*(size_t *)argument];
	uint64_t succeeded = life->succeeded, signal = p2prma_signal_read(life->target.region);
	uint64_t tally = atomic_load((_Atomic uint64_t *)(life->target.data + TALLY_AT));

	check_le(succeeded, signal);
	check_le(signal, tally);
	check_le(tally, life->tried);
}

/* Memory that outlasts its region is watched until the owner's next revocation. */
static void revoke_region(struct peer *self, void *argument)
{
	static unsigned char *watched, as_released[LENGTH];
	struct target *target = &board->lives[*(size_t *)argument].target;

	if (watched) {
		size_t lead = (uintptr_t)watched % getpagesize();

		check_bytes(watched, as_released, LENGTH);
		check_ok(munmap(watched - lead, lead + LENGTH));
	}
	audit(self, argument);
	check_ok(p2prma_region_release(target->region));
	watched = target->memory == ALLOCATED ? NULL : target->data;
	if (watched)
		memcpy(as_released, watched, LENGTH);
}

/* ---- The test's own process ---- */

struct chaos {
	uint64_t random;
	struct peer *owners[OWNERS], *origins[ORIGINS];
	size_t first_lives[OWNERS]; /* Of each owner's current process. */
	size_t revoked, killed;
};

static void populate(struct chaos *chaos, size_t place)
{
	struct target *target = &board->lives[board->life_count].target;

	*target = (struct target){.owner = chaos->owners[place % OWNERS],
				  .memory = ALLOCATED << random_below(&chaos->random, 3),
				  .length = LENGTH,
				  .rights = READ_WRITE};
	peer_call(target->owner, give_birth, target);
	board->places[place] = board->life_count++;
}

static void replace_region(struct chaos *chaos, size_t place)
{
	size_t index = board->places[place];

	board->lives[index].fate = REVOKED;
	peer_call(chaos->owners[place % OWNERS], revoke_region, &index);
	board->lives[index].gone = true;
	chaos->revoked++;
	populate(chaos, place);
}

static void start_owner(struct chaos *chaos, size_t owner)
{
	chaos->owners[owner] = peer_spawn(random_below(&chaos->random, 4) ? ASLEEP : POLLING, NULL);
	chaos->first_lives[owner] = board->life_count;
	for (size_t place = owner; place < PLACES; place += OWNERS)
		populate(chaos, place);
}

static void replace_owner(struct chaos *chaos, size_t owner)
{
	for (size_t index = chaos->first_lives[owner]; index < board->life_count; index++)
		if (board->lives[index].target.owner == chaos->owners[owner])
			board->lives[index].fate = KILLED;
	peer_kill(chaos->owners[owner]);
	for (size_t place = owner; place < PLACES; place += OWNERS)
		board->lives[board->places[place]].gone = true;
	chaos->killed++;
	start_owner(chaos, owner);
}

static void start_origin(struct chaos *chaos, size_t origin, size_t first_life)
{
	struct orders orders = {origin, first_life, random_next(&chaos->random)};

	chaos->origins[origin] = peer_spawn(ASLEEP, NULL);
	peer_call(chaos->origins[origin], start_workers, &orders);
}

static void replace_origin(struct chaos *chaos, size_t origin)
{
	peer_kill(chaos->origins[origin]);
	chaos->killed++;
	start_origin(chaos, origin, board->life_count);
}

/* However slow the machine, some work is checked between two blows. */
static void await_work(struct chaos *chaos)
{
	uint64_t wanted = board->verified + 1 + random_below(&chaos->random, scaled(400));

	for (int64_t deadline = now_ms() + PATIENCE_MS; board->verified < wanted; usleep(2000))
		check_le(now_ms(), deadline);
}

static void soak(void)
{
	struct chaos chaos = {.random = round_seed};

	/* A dead owner's port may go to anybody. */
	if (on_path("tcp"))
		isolate_network();
	board = mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	check(board != MAP_FAILED);
	for (size_t owner = 0; owner < OWNERS; owner++)
		start_owner(&chaos, owner);
	for (size_t origin = 0; origin < ORIGINS; origin++)
		start_origin(&chaos, origin, 0);
	int64_t end = now_ms() + 1000LL * round_seconds;
	for (size_t blow = 1; blow <= 16 || now_ms() < end || !board->stale || !board->lost; blow++) {
		if (board->life_count + PLACES >= LIVES_MAX)
			break;
		await_work(&chaos);
		if (blow % 16 == 6)
			replace_origin(&chaos, random_below(&chaos.random, ORIGINS));
		else if (blow % 8 == 3)
			replace_owner(&chaos, random_below(&chaos.random, OWNERS));
		else
			replace_region(&chaos, random_below(&chaos.random, PLACES));
	}
	board->stopping = true;
	for (size_t origin = 0; origin < ORIGINS; origin++)
		peer_call(chaos.origins[origin], join_workers, &origin);
	for (size_t place = 0; place < PLACES; place++)
		peer_call(chaos.owners[place % OWNERS], audit, &(size_t){board->places[place]});
	check(board->stale && board->lost);
	fprintf(stderr,
		"%s, seed %ju: %ju operations verified, %ju stale and %ju lost; %zu regions revoked, %zu peers "
		"killed\n",
		test_path(), (uintmax_t)round_seed, (uintmax_t)board->verified, (uintmax_t)board->stale,
		(uintmax_t)board->lost, chaos.revoked, chaos.killed);
}

Standalone(soak, operations_match_a_model_while_peers_die_and_regions_go)
{
	round_seconds = strtoul(getenv("TEST_SOAK_SECONDS") ?: "3", NULL, 10);
	round_seed = strtoull(getenv("TEST_SEED") ?: "1", NULL, 0);
	check_le(round_seconds, ROUND_SECONDS);
	soak();
}
