/* SPDX-License-Identifier: BSD-3-Clause */
/* Runs task graphs on p2prma and on StarPU-MPI in turn, checks every result, and compares the times. */
#include "graph.h"
#include <ctype.h>
#include <mpi.h>
#include <sched.h>
#include <string.h>
#include <sys/param.h>
#include <sys/sysinfo.h>
#include <unistd.h>

static const char usage[] = "usage: graphs [-r ROUNDS] [-l p2prma|mpi|mpi-inline]... GRAPH...\n"
			    "  cholesky:TILE_SIDExTILES_PER_SIDE   such as cholesky:128x16\n"
			    "  stencil:WIDTHxSTRIP_HEIGHTxSTEPS    such as stencil:4096x16x100\n"
			    "  chain:WORDSxCHAINSxSTEPS            such as chain:1x1x2000";

constexpr int LAYERS = 3;
constexpr int ROUNDS_MAX = 1000;
constexpr int EXTENT_MAX = 1 << 24;

static const struct layer *const layers[LAYERS] = {&over_p2prma, &over_mpi, &over_mpi_inline};

static bool is_chosen[LAYERS];
static int my_cpus;

struct trial {
	const char *name;
	const struct graph *graph;
	int shape[DIMENSIONS_MAX];
};

/* Reads a number that `separator` follows, and returns what comes after that. */
static const char *parse_count(const char *text, char separator, int max, int *count)
{
	char *end;
	long number = strtol(text, &end, 10);

	if (number < 1 || number > max || tolower((unsigned char)*end) != separator)
		errx(2, "expected a number from 1 to %d, and then %s, at '%s'\n%s", max, separator ? "an x" : "no more",
		     text, usage);
	*count = (int)number;
	return end + 1;
}

static void parse_trial(const char *text, struct trial *trial)
{
	static const struct graph *const graphs[] = {&cholesky, &stencil, &chain, nullptr};
	size_t length = strcspn(text, ":");

	for (const struct graph *const *graph = graphs; *graph; graph++)
		if (text[length] && strlen((*graph)->name) == length && !strncasecmp(text, (*graph)->name, length))
			trial->graph = *graph;
	if (!trial->graph)
		errx(2, "'%s' is not a graph\n%s", text, usage);
	trial->name = text;
	text += length + 1;
	for (int i = 0; i < MIN(trial->graph->dimensions, DIMENSIONS_MAX); i++)
		text = parse_count(text, i + 1 < trial->graph->dimensions ? 'x' : 0, EXTENT_MAX, &trial->shape[i]);
}

static int parse_layer(const char *name)
{
	for (int i = 0; i < LAYERS; i++)
		if (!strcasecmp(name, layers[i]->name))
			return i;
	errx(2, "'%s' is not a layer\n%s", name, usage);
}

/* StarPU's idle workers spin. Without this, one that shares its core with a layer's thread would hold that up. */
static unsigned yield_core(void *)
{
	sched_yield();
	return 0;
}

/* Those that the launcher bound this rank to, or else its share of the host's. */
static int count_my_cpus(void)
{
	cpu_set_t cpus;
	MPI_Comm host;
	int ranks_here;

	MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
	MPI_Comm_size(host, &ranks_here);
	MPI_Comm_free(&host);
	if (sched_getaffinity(0, sizeof(cpus), &cpus) < 0)
		err(1, "sched_getaffinity");
	return MIN(CPU_COUNT(&cpus), get_nprocs() / ranks_here);
}

/* Every layer gets the same workers on the same CPUs, of which one is left for its thread if there are several. */
static void open_layer(void)
{
	struct starpu_conf conf;
	char name[32];

	setenv("STARPU_SILENT", "1", false);
	setenv("STARPU_WORKERS_NOBIND", "1", false);
	/* StarPU keeps its calibration under this name, and aborts if it reads what another rank is still writing. */
	snprintf(name, sizeof(name), "rank-%d", my_rank);
	setenv("STARPU_HOSTNAME", name, false);
	starpu_conf_init(&conf);
	conf.ncpus = MIN(MAX(my_cpus, 1), STARPU_MAXCPUS);
	conf.reserve_ncpus = conf.ncpus > 1;
	conf.ncuda = conf.nopencl = 0;
	layer->open(&conf);
}

/* From the first task's submission to the last one's end on any rank. */
static double run(const struct trial *trial)
{
	trial->graph->open(trial->shape);
	wait_for_all_ranks();

	double start = starpu_timing_now();
	trial->graph->submit();
	wait_for_all_ranks();
	double microseconds = starpu_timing_now() - start;

	if (!trial->graph->is_correct())
		errx(1, "%s on %s is wrong", trial->name, layer->name);
	trial->graph->close();
	return microseconds / 1000;
}

/* The first run is untimed: it makes connections, and touches the buffers and memory that the second uses again. */
static double take_turn(const struct trial *trial)
{
	open_layer();
	int hook = starpu_idle_hook_register(yield_core, nullptr);

	run(trial);
	double milliseconds = run(trial);
	starpu_idle_hook_deregister(hook);
	layer->close();
	return milliseconds;
}

static int compare_doubles(const void *left, const void *right)
{
	double a = *(const double *)left, b = *(const double *)right;

	return (a > b) - (a < b);
}

static double quartile(double *values, int count, int which)
{
	qsort(values, count, sizeof(*values), compare_doubles);
	return values[(count * which) / 4];
}

/* A speed-up is taken within each round, as a machine's speed drifts. */
static void report(const char *name, double (*milliseconds)[ROUNDS_MAX], int rounds)
{
	double speed_ups[LAYERS][ROUNDS_MAX];

	for (int i = 1; i < LAYERS; i++)
		for (int round = 0; round < rounds && is_chosen[0] && is_chosen[i]; round++)
			speed_ups[i][round] = milliseconds[i][round] / milliseconds[0][round];
	printf("%s on %d ranks: correct\n", name, rank_count);
	for (int i = 0; i < LAYERS; i++) {
		if (!is_chosen[i])
			continue;
		printf("  %-10s %8.1f ms", layers[i]->name, quartile(milliseconds[i], rounds, 2));
		if (is_chosen[0] && i > 0)
			printf("   p2prma's speed-up %.2f (quartiles %.2f and %.2f)", quartile(speed_ups[i], rounds, 2),
			       quartile(speed_ups[i], rounds, 1), quartile(speed_ups[i], rounds, 3));
		putchar('\n');
	}
	fflush(stdout);
}

/* The layers take turns, in a changing order. */
static void compare_layers(const struct trial *trial, int rounds)
{
	double milliseconds[LAYERS][ROUNDS_MAX];

	for (int round = 0; round < rounds; round++)
		for (int turn = 0; turn < LAYERS; turn++) {
			int which = (round + turn) % LAYERS;

			layer = layers[which];
			if (is_chosen[which])
				milliseconds[which][round] = take_turn(trial);
		}
	if (my_rank == 0)
		report(trial->name, milliseconds, rounds);
}

int main(int argc, char **argv)
{
	int rounds = 5, threading;

	for (int option; (option = getopt(argc, argv, "r:l:")) != -1;)
		if (option == 'r')
			parse_count(optarg, 0, ROUNDS_MAX, &rounds);
		else if (option == 'l')
			is_chosen[parse_layer(optarg)] = true;
		else
			errx(2, "%s", usage);
	if (!memchr(is_chosen, true, LAYERS))
		memset(is_chosen, true, LAYERS);
	int trial_count = argc - optind;
	if (!trial_count)
		errx(2, "%s", usage);
	struct trial *trials = allocate(trial_count, sizeof(*trials));
	for (int i = 0; i < trial_count; i++)
		parse_trial(argv[optind + i], &trials[i]);

	/* StarPU-MPI's thread would otherwise hold up a worker on its core for whole time slices. */
	setenv("OMPI_MCA_mpi_yield_when_idle", "1", false);
	MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &threading);
	MPI_Comm_rank(MPI_COMM_WORLD, &my_rank);
	MPI_Comm_size(MPI_COMM_WORLD, &rank_count);
	my_cpus = count_my_cpus();
	for (int i = 0; i < trial_count; i++)
		compare_layers(&trials[i], rounds);
	free(trials);
	MPI_Finalize();
	return 0;
}
