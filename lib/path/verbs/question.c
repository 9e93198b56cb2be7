/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * Questions about regions, which ride on updates. An origin asks for a region's key on this connection's device, if
 * that is not the handle's, and for a cell to write its signals to. It chooses the cell, so none changes hands unasked.
 */
#include "path/verbs/verbs.h"

#include <search.h>
#include <stdlib.h>

static int compare_slots(const void *left, const void *right)
{
	uint32_t one = ((const struct known_region *)left)->facts.slot;
	uint32_t other = ((const struct known_region *)right)->facts.slot;
	return (one > other) - (one < other);
}

static struct known_region *in_slot(struct verbs_channel *verbs, uint32_t slot)
{
	if (verbs->recent_region && verbs->recent_region->facts.slot == slot)
		return verbs->recent_region;
	struct known_region **found =
		tfind(&(struct known_region){.facts.slot = slot}, &verbs->known_regions, compare_slots);
	return found ? verbs->recent_region = *found : nullptr;
}

struct known_region *known_region_find(struct verbs_channel *verbs, const struct target *target)
{
	struct known_region *known = in_slot(verbs, target->slot);
	return known && known->facts.key == target->key ? known : nullptr;
}

/* A slot's next region takes over its cell. Otherwise they are taken in turn. */
static void choose_cell(struct verbs_channel *verbs, struct known_region *known)
{
	if (known->cell != NO_CELL || !verbs->cell_count ||
	    !(verbs->cell_users = verbs->cell_users ?: calloc(verbs->cell_count, sizeof(known))))
		return;
	known->cell = (uint8_t)(verbs->next_cell++ % verbs->cell_count);
	struct known_region **user = &verbs->cell_users[known->cell];
	if (*user) {
		(*user)->cell = NO_CELL;
		(*user)->facts.key *= (*user)->answered; /* Its answer may never come. */
	}
	*user = known;
}

struct known_region *known_region_ask(struct verbs_channel *verbs, const struct target *target, bool wants_cell)
{
	struct known_region *known = in_slot(verbs, target->slot);
	if (!known && (known = malloc(sizeof(*known)))) {
		*known = (struct known_region){.facts.slot = target->slot, .cell = NO_CELL};
		if (!tsearch(known, &verbs->known_regions, compare_slots)) {
			free(known);
			return nullptr;
		}
	}
	if (!known)
		return nullptr;
	*known = (struct known_region){.facts = {.key = target->key, .slot = target->slot},
				       .cell = known->cell,
				       .question = ++verbs->questions};
	if (wants_cell)
		choose_cell(verbs, known);
	return verbs->unasked = known;
}

void known_region_forget(struct verbs_channel *verbs, uint32_t slot, uint64_t key)
{
	struct known_region *known = known_region_find(verbs, &(struct target){.key = key, .slot = slot});
	if (known && known->answered)
		known->facts.key = 0;
}

void questions_write(struct verbs_channel *verbs, struct update *update)
{
	if (verbs->unasked) {
		update->flags |= UPDATE_ASKS | (verbs->handle_keys_work ? 0 : UPDATE_WANTS_KEY);
		update->question = verbs->unasked->question;
		update->cell = verbs->unasked->cell;
		update->region = verbs->unasked->facts;
		verbs->unasked = nullptr;
	} else if (verbs->answers_due) {
		unsigned index = (unsigned)__builtin_ctzg(verbs->answers_due);
		const struct grant_of_cell *grant = &verbs->grants[index];
		verbs->answers_due &= verbs->answers_due - 1;
		verbs->answers_urgent &= verbs->answers_due != 0;
		update->flags |= UPDATE_ANSWERS;
		update->question = grant->question;
		update->region = (struct region_facts){.key = grant->key, .slot = grant->slot};
		region_look_up(verbs->device, &update->region, nullptr);
	}
}

static void answer(struct verbs_channel *verbs, const struct grant_of_cell *grant, bool urgent)
{
	verbs->answers_due |= (unsigned __int128)1 << (grant - verbs->grants);
	verbs->answers_urgent |= urgent;
}

static void take_question(struct verbs_channel *verbs, const struct update *update)
{
	if (!verbs->grants && !(verbs->grants = calloc(verbs->cell_count + 1, sizeof(*verbs->grants)))) {
		cause_set("out of memory");
		return verbs_break(verbs);
	}
	bool names_cell = update->cell < verbs->cell_count, wants_key = update->flags & UPDATE_WANTS_KEY;
	struct grant_of_cell *grant = &verbs->grants[names_cell ? update->cell : verbs->cell_count];
	struct region_facts facts = update->region;
	cell_withdraw(grant);
	grant->channel = verbs;
	grant->key = facts.key;
	grant->slot = facts.slot;
	grant->question = update->question;
	region_look_up(verbs->device, &facts, names_cell ? grant : nullptr);
	if (!wants_key || !facts.is_live || facts.rights)
		return answer(verbs, grant, wants_key);
	/* Registering takes long, so it is not done under this channel's lock. The origin asks no more meanwhile. */
	verbs->unexposed = grant;
	pthread_mutex_lock(&verbs->lock);
	verbs->wanted = facts;
	pthread_mutex_unlock(&verbs->lock);
	channel_call_service(verbs);
}

/* Under the channel's `lock`. */
void questions_take_exposure(struct verbs_channel *verbs)
{
	if (verbs->unexposed && !verbs->wanted.key) {
		answer(verbs, verbs->unexposed, true);
		verbs->unexposed = nullptr;
	}
}

void questions_read(struct verbs_channel *verbs, const struct update *update)
{
	if (verbs->owner && (update->flags & UPDATE_ASKS))
		return take_question(verbs, update);
	struct known_region *known = update->flags & UPDATE_ANSWERS ? in_slot(verbs, update->region.slot) : nullptr;
	if (known && known->question == update->question && known->facts.key == update->region.key) {
		known->facts = update->region;
		known->answered = true;
	}
}

void questions_close(struct verbs_channel *verbs)
{
	for (unsigned i = 0; verbs->grants && i < verbs->cell_count; i++)
		cell_withdraw(&verbs->grants[i]);
	free(verbs->grants);
	free(verbs->cell_users);
	tdestroy(verbs->known_regions, free);
}
