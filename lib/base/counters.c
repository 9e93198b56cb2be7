/* SPDX-License-Identifier: BSD-3-Clause */
#include "base/counters.h"

#include <stdio.h>

void counters_merge(struct counters *sum, const struct counters *part)
{
	for (int path = 0; path < PATH_COUNT; path++)
		for (int route = 0; route < ROUTE_COUNT; route++)
			traffic_add(&sum->traffic[path][route], load_relaxed(&part->traffic[path][route].operations),
				    load_relaxed(&part->traffic[path][route].bytes));
	for (int event = 0; event < EVENT_COUNT; event++)
		count_event(sum, event, load_relaxed(&part->events[event]));
}

int counters_list(const struct counters *counters, p2prma_counter *list, size_t max)
{
	static const char *const routes[ROUTE_COUNT] = {"mapped", "moved", "served", "staged"};
	static const enum route first_route[PATH_COUNT] = {ROUTE_MAPPED, ROUTE_MOVED, ROUTE_SERVED};
	static const char *const events[EVENT_COUNT] = {
		"connections.made",  "connections.accepted", "errors", "requests.served", "verbs.posts",
		"verbs.completions", "verbs.copied_bytes",
	};
	p2prma_counter all[2 * PATH_COUNT * ROUTE_COUNT + EVENT_COUNT] = {}, *next = all;
	for (int path = 0; path < PATH_COUNT; path++) {
		for (enum route route = first_route[path]; route < ROUTE_COUNT; route++, next += 2) {
			snprintf(next[0].name, sizeof(next->name), "%s.%s.operations", path_names[path], routes[route]);
			snprintf(next[1].name, sizeof(next->name), "%s.%s.bytes", path_names[path], routes[route]);
			next[0].value = counters->traffic[path][route].operations;
			next[1].value = counters->traffic[path][route].bytes;
		}
	}
	for (int event = 0; event < EVENT_COUNT; event++, next++) {
		snprintf(next->name, sizeof(next->name), "%s", events[event]);
		next->value = counters->events[event];
	}
	if (max)
		memcpy(list, all, MIN(max, (size_t)(next - all)) * sizeof(*list));
	return (int)(next - all);
}
