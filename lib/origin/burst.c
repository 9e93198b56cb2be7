/* SPDX-License-Identifier: BSD-3-Clause */
#include "origin/burst.h"

#include "origin/issue.h"
#include "origin/route.h"

/* A burst that is held for longer than this, and than its posts should take, has been held in vain. */
constexpr uint64_t HOLD_TIME = 50 * MICROSECOND;
constexpr uint64_t POST_TIME = 250;
constexpr unsigned BACKOFF_MAX = 4096;

void burst_start(struct link *link)
{
	static const struct {
		unsigned long_burst, eager_sends[2];
	} policies[PATH_COUNT] = {[PATH_SHM] = {4, {8, 1}}, [PATH_VERBS] = {2, {1, 1}}, [PATH_TCP] = {2, {1, 0}}};
	uint64_t posts = link_posts(link);
	link->long_bursts = !link->lone_flush && posts - link->burst_start >= policies[link->path].long_burst;
	link->eager_sends = policies[link->path].eager_sends[link->long_bursts];
	/* After a burst that had to wake the owner anyway, the kernel's copies would only put that off. */
	link->wakes_owner = posts - link->burst_start + link->kernel_copies > KERNEL_COPIES_MAX;
	link->kernel_copies = 0;
	link->burst_poll = thread_polls;
	link->burst_start = posts;
	link->flush_likely = link->lone_flush;
	link->lone_flush = false;
}

void burst_back_off(struct link *link)
{
	link->unheld_posts = link->backoff;
	link->backoff = MIN(4 * link->backoff + 1, BACKOFF_MAX);
	link->held_since = 0;
}

static bool is_held_too_long(const struct link *link)
{
	return clock_now() - link->held_since > HOLD_TIME + POST_TIME * (link_posts(link) - link->posts_sent);
}

void burst_send(struct link *link)
{
	if (link->held_since && is_held_too_long(link))
		burst_back_off(link);
	else if (link->held_since && link->backoff)
		link->backoff--;
	link->held_since = 0;
	link_send(link);
}

void burst_send_or_hold(struct link *link, bool prompt)
{
	source_note_work(link->source);
	if (!link_has_unsent(link))
		return;
	prompt |= link->flush_likely;
	link->flush_likely = false;
	bool backing_off = link->unheld_posts;
	link->unheld_posts -= backing_off;
	/* An event loop is about to sleep. */
	link->holds = !link->eager_sends && !backing_off && !ready_fd_is_open(&link->table->ready);
	if ((prompt && !link->holds) || link_is_pushing(link) || (link->held_since && is_held_too_long(link))) {
		link->eager_sends -= link->eager_sends > 0;
		link->held_since = 0;
		return link_send(link);
	}
	bool bursts = link->long_bursts || link_posts(link) - link->burst_start > 1;
	if (!link->held_since && link->holds && (prompt || bursts))
		link->held_since = clock_now();
	if (!bursts || backing_off || link->failures != link->failures_reported || link->report_due ||
	    link_is_idle(link) || !link->peer->origin->has_barriers)
		return;
	/* The writer can add only what is like this post, and can't wait for a fence. */
	if (link->requests != link->last_write.requests || channel_room(link->channel) ||
	    !link_has_reached(link, link->fence))
		link->channel->small_write_key = 0;
	store_relaxed(&link->writer, this_thread());
}
