/* SPDX-License-Identifier: BSD-3-Clause */
#include "origin/failure.h"

#include <stdio.h>

void failure_set(const struct link *link, struct pending *failure, int status)
{
	if (failure->status)
		return;
	failure->status = status;
	if (asprintf(&failure->message, PEER_NAME ": %s", peer_name(link->peer), last_cause()) < 0)
		failure->message = nullptr;
}

void link_note_reported(struct link *link)
{
	link->failures_reported = link->failures;
	link->reported_requests = link->acknowledged;
	link->reported_moves = link->channel ? link->channel->moves_lost : 0;
	link->report_due = link->channel;
}

void operation_fail(struct link *link, struct pending *pending, int status)
{
	if (pending && pending->status) {
		/* Its moves and its signal may each fail, but it is reported once. */
		if (link->failures == link->failures_reported)
			link_note_reported(link);
		return;
	}
	count_event(&link->counters, ERRORS, 1);
	if (pending && pending->cookie)
		return failure_set(link, pending, status);
	if (pending)
		pending->status = status;
	link->failures++;
	failure_set(link, &link->failure, status);
}

void transfer_abandon(struct link *link, struct transfer *transfer, int status)
{
	link->credits += notice_credits(transfer->operation.notice_length);
	transfer->operation.signals = false;
	transfer->operation.notice_length = 0;
	operation_fail(link, pending_at(link, transfer->number), status);
}

static bool has_move(const struct pending *pending, uint64_t move)
{
	const struct transfer *transfer = pending->transfer;
	return transfer ? transfer->start.moves <= move && move < transfer->end.moves : move + 1 == pending->end.moves;
}

bool link_move_failed(struct channel *channel, uint64_t move, enum refusal refusal)
{
	struct link *link = channel->source->object;
	uint64_t number = link->retired;
	while (number < link->appended && !has_move(pending_at(link, number), move))
		number++;
	struct pending *pending = number < link->appended ? pending_at(link, number) : nullptr;
	if (pending && pending->status)
		return false;
	operation_fail(link, pending, refusal_fault(refusal));
	return !pending || !pending->cookie;
}
