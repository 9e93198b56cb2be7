/* SPDX-License-Identifier: BSD-3-Clause */
/* The owner's side of one-sided signals: whoever reads a signal first adds what origins have written to its cells. */
#include "path/verbs/verbs.h"

constexpr unsigned READ_TRIES = 4;

/* A torn record is about to be newer than the whole one, which may itself have been read too early. */
static struct signal_record newest_record(const volatile struct cell *cell)
{
	struct signal_record newest = {};
	bool torn = true;
	for (unsigned tries = 0; torn && tries < READ_TRIES; tries++) {
		torn = false;
		for (size_t i = 0; i < array_length(cell->records); i++) {
			struct signal_record record = cell->records[i];
			if (record.check != signal_check(record.total, record.end))
				torn = true;
			else if (record.end > newest.end)
				newest = record;
		}
	}
	atomic_thread_fence(memory_order_acquire); /* Pairs with the NIC's order: the data, and then the record. */
	return newest;
}

static struct cell *cell_of(const struct grant_of_cell *grant)
{
	return cell_at(grant->channel, (unsigned)(grant - grant->channel->grants));
}

/* Under the pin's lock. */
static void collect(struct grant_of_cell *grant, struct pin *pin)
{
	struct signal_record newest = newest_record(cell_of(grant));
	if (newest.end <= grant->counted.end)
		return;
	slot_signal(pin->slot, newest.total - grant->counted.total);
	grant->counted = newest;
}

/* A WRITE wakes nobody, so a waiter that is about to sleep has its origins follow their signals with an update. */
static void ask_for_doorbells(struct verbs_channel *verbs)
{
	/* Pairs with take_doorbell. */
	if (!atomic_load(&verbs->wants_doorbells) && !atomic_exchange(&verbs->wants_doorbells, true))
		channel_wake(verbs, true);
}

void verbs_pin_collect(struct pin *pin)
{
	if (!atomic_load(&pin->grants)) /* Pairs with cell_grant. */
		return;
	pthread_mutex_lock(&pin->lock);
	for (struct grant_of_cell *grant = load_relaxed(&pin->grants); grant; grant = grant->next) {
		collect(grant, pin);
		if (event_count_has_waiters(&pin->slot->event))
			ask_for_doorbells(grant->channel);
	}
	pthread_mutex_unlock(&pin->lock);
}

/* Under the pin's lock. The origin writes nothing to the cell between its question and the answer. */
void cell_grant(struct grant_of_cell *grant, struct pin *pin)
{
	*cell_of(grant) = (struct cell){.is_live = true};
	grant->counted = (struct signal_record){};
	grant->next = load_relaxed(&pin->grants);
	store_relaxed(&grant->pin, pin);
	atomic_store(&pin->grants,
		     grant); /* Pairs with verbs_pin_collect: it sees the grant, or this sees its waiter. */
	if (event_count_has_waiters(&pin->slot->event))
		ask_for_doorbells(grant->channel);
}

void cells_revoke(struct pin *pin)
{
	for (struct grant_of_cell *grant = atomic_exchange(&pin->grants, nullptr), *next; grant; grant = next) {
		next = grant->next;
		cell_of(grant)->is_live = false;
		store_release(&grant->pin, nullptr); /* Pairs with lock_pin_of. */
	}
}

static struct pin *lock_pin_of(struct grant_of_cell *grant)
{
	struct pin *pin = load_acquire(&grant->pin); /* Pairs with cells_revoke. */
	if (!pin)
		return nullptr;
	pthread_mutex_lock(&pin->lock);
	if (load_relaxed(&grant->pin))
		return pin;
	pthread_mutex_unlock(&pin->lock);
	return nullptr;
}

void cell_withdraw(struct grant_of_cell *grant)
{
	struct pin *pin = lock_pin_of(grant);
	if (!pin)
		return;
	collect(grant, pin);
	struct grant_of_cell *before = load_relaxed(&pin->grants);
	if (before == grant)
		atomic_store(&pin->grants,
			     grant->next); /* After the collection, for a reader that then finds no grant. */
	for (; before; before = before->next)
		if (before->next == grant)
			before->next = grant->next;
	store_relaxed(&grant->pin, nullptr);
	pthread_mutex_unlock(&pin->lock);
}

bool cells_collect(struct verbs_channel *verbs)
{
	bool awaited = false;
	for (unsigned i = 0; verbs->grants && i < verbs->cell_count; i++) {
		struct pin *pin = lock_pin_of(&verbs->grants[i]);
		if (!pin)
			continue;
		awaited |= event_count_has_waiters(&pin->slot->event);
		collect(&verbs->grants[i], pin);
		pthread_mutex_unlock(&pin->lock);
	}
	return awaited;
}

uint64_t cells_last_signal(const struct verbs_channel *verbs)
{
	uint64_t end = 0;
	for (unsigned i = 0; i < verbs->cell_count; i++) {
		struct signal_record record = newest_record(cell_at(verbs, i));
		end = MAX(end, record.end);
	}
	return end;
}
