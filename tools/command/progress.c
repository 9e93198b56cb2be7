/* SPDX-License-Identifier: BSD-3-Clause */
/* The progress bar. */
#include "command.h"
#include <stdio.h>
#include <time.h>
#include <unistd.h>

constexpr double MIB = 1 << 20;
constexpr double REDRAW_SECONDS = 0.1;

static bool is_shown, is_drawn;
static size_t total_bytes;
static double started, drawn;

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void draw(size_t done)
{
	static const char bar[] = "##############################";
	const int width = sizeof(bar) - 1;

	drawn = now();
	is_drawn = true;
	fputc('\r', stderr);
	if (total_bytes) {
		double share = (double)done / (double)total_bytes;

		fprintf(stderr, "[%-*.*s] %3d%%  ", width, (int)(share * width), bar, (int)(share * 100));
	}
	fprintf(stderr, "%.1f MiB  %.0f MiB/s\033[K", (double)done / MIB, (double)done / MIB / (drawn - started));
}

void progress_start(size_t total)
{
	is_shown = isatty(STDERR_FILENO);
	total_bytes = total;
	started = drawn = now();
}

void progress_update(size_t done)
{
	if (is_shown && now() - drawn >= REDRAW_SECONDS)
		draw(done);
}

void progress_finish(size_t done)
{
	if (is_shown)
		draw(done);
	progress_interrupt();
}

void progress_interrupt(void)
{
	if (is_drawn)
		fputc('\n', stderr);
	is_drawn = false;
}
