/* SPDX-License-Identifier: BSD-3-Clause */
/* Rights and actions are both plain integers, so a compiler lets one stand for the other. */
#include "harness.h"

Scenario(actions, no_mix_of_rights_is_one, BOTH_MEMORIES)
{
	struct target *target = target_open(rig, 8, READ_WRITE);
	uint64_t theirs = 1111, mine = 2222, previous = 3333;
	p2prma_op probe = {.action = P2PRMA_PUT, .remote = target->remote};
	p2prma_completion completion;
	p2prma_notice notice;

	target_write(target, 0, &theirs, 8);
	/* First with no connection, and then with one. */
	for (unsigned variant = 0; variant < 8; variant++) {
		for (unsigned rights = 1; rights <= (READ_WRITE | P2PRMA_SHARE_PAGES); rights++) {
			p2prma_op op = {.action = rights,
					.type = variant & 1 ? P2PRMA_U64 : P2PRMA_BYTE,
					.remote = target->remote,
					.count = 1,
					.local = &mine,
					.expected = &theirs,
					.previous = &previous};

			if (variant & 2) {
				op.signal_add = op.notice_length = 1;
				op.notice = op.cookie = "!";
			}
			check_error(p2prma_submit(rig->queue, &op, 1), EINVAL);
			check_contains(p2prma_last_error(), "action");
			if (variant & 4)
				check_eq(p2prma_submit(rig->queue, (p2prma_op[]){probe, op, probe}, 3), 1);
		}
	}
	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	check(mine == 2222 && previous == 3333);
	target_expect(target, 0, &theirs, 8);
	check_eq(target_signal(target), 0);
	check_eq(peer_receive(rig->owner, &notice, 0), 0);
	check_eq(p2prma_queue_poll(rig->queue, &completion, 1, 0), 0);
}

/* Bindings in other languages copy these numbers. */
Standalone(actions, are_numbered_from_16)
{
	static const unsigned actions[] = {P2PRMA_PUT,		P2PRMA_GET, P2PRMA_LOAD, P2PRMA_SWAP,
					   P2PRMA_COMPARE_SWAP, P2PRMA_ADD, P2PRMA_MIN,	 P2PRMA_MAX,
					   P2PRMA_AND,		P2PRMA_OR,  P2PRMA_XOR};

	for (size_t i = 0; i < COUNT_OF(actions); i++)
		check_eq(actions[i], 16 + i);
}
