/* SPDX-License-Identifier: BSD-3-Clause */
/* The caller's memory as devices know it: at most one registration for each pin, device and purpose, made on demand. */
#include "path/verbs/verbs.h"

#include <search.h>
#include <stdlib.h>

constexpr size_t TRANSIENT_PIN_MIN = 128 * KIB; /* From here, registering a buffer costs less than copying it. */
constexpr size_t REGISTRATION_COST = 8 * MIB;	/* In bytes of a parent that are worth pinning to save one. */

/* Ranges that overlap are equal. */
static int compare_ranges(const void *left_pin, const void *right_pin)
{
	const struct pin *left = left_pin, *right = right_pin;
	if ((uintptr_t)left->address + left->length <= (uintptr_t)right->address)
		return -1;
	return (uintptr_t)right->address + right->length <= (uintptr_t)left->address;
}

/* Fails if the pin is free. */
static bool pin_hold(struct pin *pin)
{
	unsigned holders = load_relaxed(&pin->holders);
	while (holders && !atomic_compare_exchange_weak(&pin->holders, &holders, holders + 1))
		;
	return holders;
}

static struct pin *pin_new(struct verbs_path *path, char *address, size_t length, struct pin *parent, bool indexed)
{
	pthread_mutex_lock(&path->lock);
	struct pin *pin = path->free_pins;
	if (pin) {
		path->free_pins = pin->next_free;
	} else if ((pin = malloc(sizeof(*pin)))) {
		*pin = (struct pin){
			.retired = true, .registering = PTHREAD_MUTEX_INITIALIZER, .lock = PTHREAD_MUTEX_INITIALIZER};
	}
	if (pin) {
		pin->address = address;
		pin->length = length;
		pin->parent =
			parent && parent->parent && !load_relaxed(&parent->parent->retired) ? parent->parent : parent;
		if (pin->parent)
			pin_hold(pin->parent);
		store_relaxed(&pin->benefit, 0);
		struct pin **found = indexed ? tsearch(pin, &path->pins, compare_ranges) : nullptr;
		pin->indexed = found && *found == pin;
		store_release(&pin->holders, 1); /* Pairs with pin_hold. */
	}
	pthread_mutex_unlock(&path->lock);
	return pin;
}

struct pin *verbs_pin_open(struct path *path, char *address, size_t length, struct pin *parent, bool is_region)
{
	struct pin *pin = pin_new(verbs_path_of(path), address, length, parent, is_region && length > P2PRMA_COPY_MAX);
	if (pin)
		atomic_store(&pin->retired, false); /* Pairs with find_local. */
	return pin;
}

void pin_release(struct verbs_path *path, struct pin *pin)
{
	for (struct pin *parent; pin && atomic_fetch_sub(&pin->holders, 1) == 1; pin = parent) {
		defer_cancellation();
		for (struct registration *local = atomic_exchange(&pin->local, nullptr), *next; local; local = next) {
			next = local->next;
			deregister(local->device, local->mr);
			free(local);
		}
		parent = pin->parent;
		pthread_mutex_lock(&path->lock);
		pin->next_free = path->free_pins;
		path->free_pins = pin;
		pthread_mutex_unlock(&path->lock);
	}
}

void pins_close(struct verbs_path *path)
{
	for (struct pin *pin; (pin = path->free_pins); free(pin))
		path->free_pins = pin->next_free;
	free(path->exported);
}

static struct registration *registration_on(struct registration *list, const struct device *device)
{
	while (list && list->device != device)
		list = list->next;
	return list;
}

/* Pinning faults every page in, so a large parent is left alone until its children's own registrations cost as much. */
static bool is_worth_pinning(struct pin *parent, size_t child_length, const struct device *device)
{
	if (!parent || parent->length > device->path->memlock / 4)
		return false;
	if (load_relaxed(&parent->benefit) < parent->length)
		atomic_fetch_add(&parent->benefit, MAX(child_length, REGISTRATION_COST));
	return load_relaxed(&parent->benefit) >= parent->length;
}

static bool open_window(struct pin *pin, struct registration *exposed, unsigned access)
{
	const struct device *device = exposed->device;
	if (!pin->parent || !load_relaxed(&device->has_windows) || !is_worth_pinning(pin->parent, pin->length, device))
		return false;
	pthread_mutex_lock(&pin->parent->registering);
	bool opened = !load_relaxed(&pin->parent->retired) && window_open(pin, exposed, access);
	pthread_mutex_unlock(&pin->parent->registering);
	return opened;
}

/* Under `registering`. Signals and updates land in strictly ordered memory, so they can't overtake the data. */
static const struct registration *expose(struct pin *pin, struct device *device)
{
	struct registration *exposed = registration_on(pin->exposed, device);
	if (exposed || !pin->rights || !pin->length || !(exposed = malloc(sizeof(*exposed))))
		return exposed;
	*exposed = (struct registration){.next = pin->exposed, .device = device};
	unsigned access = (pin->rights & P2PRMA_READ ? IBV_ACCESS_REMOTE_READ : 0) |
			  (pin->rights & P2PRMA_WRITE ? IBV_ACCESS_REMOTE_WRITE : 0);
	if (!open_window(pin, exposed, access)) {
		access |= IBV_ACCESS_RELAXED_ORDERING | (pin->rights & P2PRMA_WRITE ? IBV_ACCESS_LOCAL_WRITE : 0);
		exposed->mr = register_for_peers(device, pin->address, pin->length, access, &exposed->address);
		if (!exposed->mr) {
			report_unpinned(device->path, "a region", pin->length, "is served by this process's CPU");
			free(exposed);
			return nullptr;
		}
		exposed->rkey = exposed->mr->rkey;
		store_relaxed(&pin->benefit, pin->length);
	}
	pthread_mutex_lock(&pin->lock);
	pin->exposed = exposed;
	pthread_mutex_unlock(&pin->lock);
	return exposed;
}

static bool enter_export(struct verbs_path *path, struct pin *pin, uint32_t index)
{
	pthread_mutex_lock(&path->lock);
	size_t count = 2 * (size_t)index + 16;
	struct pin **grown = index < path->exported_count ? nullptr : reallocarray(path->exported, count, sizeof(pin));
	if (grown) {
		path->exported = grown;
		while (path->exported_count < count)
			grown[path->exported_count++] = nullptr;
	}
	bool entered = index < path->exported_count;
	if (entered)
		path->exported[index] = pin;
	pthread_mutex_unlock(&path->lock);
	return entered;
}

bool verbs_pin_expose(struct path *generic, struct pin *pin, struct slot *slot, struct target *target)
{
	defer_cancellation();
	struct verbs_path *path = verbs_path_of(generic);
	pthread_mutex_lock(&pin->registering);
	if (!pin->slot && enter_export(path, pin, target->slot)) {
		pthread_mutex_lock(&pin->lock);
		pin->slot = slot;
		pin->key = target->key;
		pin->rights = load_relaxed(&slot->flags) & RIGHTS_MASK;
		pthread_mutex_unlock(&pin->lock);
	}
	bool all_ask = load_relaxed(&path->home->failed); /* No connection can use the keys in a handle. */
	const struct registration *exposed = pin->slot && !all_ask ? expose(pin, path->home) : nullptr;
	if (exposed) {
		target->address = exposed->address;
		target->rkey = exposed->rkey;
	}
	pthread_mutex_unlock(&pin->registering);
	return exposed || all_ask;
}

bool verbs_pin_close(struct path *generic, struct pin *pin)
{
	defer_cancellation();
	struct verbs_path *path = verbs_path_of(generic);
	atomic_store(&pin->retired, true);
	pthread_mutex_lock(&path->lock);
	if (pin->indexed)
		tdelete(pin, &path->pins, compare_ranges);
	pin->indexed = false;
	pthread_mutex_unlock(&path->lock);
	pthread_mutex_lock(&pin->registering);
	pthread_mutex_lock(&pin->lock);
	cells_revoke(pin);
	pin->slot = nullptr;
	pthread_mutex_unlock(&pin->lock);
	for (struct registration *exposed; (exposed = pin->exposed); free(exposed)) {
		if (!(exposed->window ? window_close(exposed->window) : deregister(exposed->device, exposed->mr)))
			break;
		pin->exposed = exposed->next;
	}
	backings_close(pin);
	bool closed = !pin->exposed;
	pthread_mutex_unlock(&pin->registering);
	if (closed)
		pin_release(path, pin);
	return closed;
}

/* It may since have become another region's, so the caller checks the key. */
static struct pin *exported_in(struct verbs_path *path, uint32_t slot)
{
	pthread_mutex_lock(&path->lock);
	struct pin *pin = slot < path->exported_count ? path->exported[slot] : nullptr;
	pthread_mutex_unlock(&path->lock);
	return pin;
}

void region_look_up(struct device *device, struct region_facts *facts, struct grant_of_cell *grant)
{
	*facts = (struct region_facts){.key = facts->key, .slot = facts->slot};
	struct pin *pin = exported_in(device->path, facts->slot);
	if (!pin)
		return;
	pthread_mutex_lock(&pin->lock);
	if (pin->slot && pin->key == facts->key) {
		const struct registration *exposed = registration_on(pin->exposed, device);
		facts->is_live = true;
		if (exposed) {
			facts->address = exposed->address;
			facts->length = pin->length;
			facts->rights = pin->rights;
			facts->rkey = exposed->rkey;
		}
		if (grant)
			cell_grant(grant, pin);
	}
	pthread_mutex_unlock(&pin->lock);
}

void region_expose(struct device *device, uint32_t slot, uint64_t key)
{
	struct pin *pin = exported_in(device->path, slot);
	if (!pin)
		return;
	pthread_mutex_lock(&pin->registering);
	if (pin->slot && pin->key == key)
		expose(pin, device);
	pthread_mutex_unlock(&pin->registering);
}

/* Read-only memory can still be a source. */
static struct registration *register_local(struct pin *pin, struct device *device, bool may_be_sink, bool is_transient)
{
	defer_cancellation();
	pthread_mutex_lock(&pin->registering);
	struct registration *first = load_relaxed(&pin->local), *local = registration_on(first, device);
	if (!local && (local = malloc(sizeof(*local)))) {
		/* On iWARP a destination is open to peers. That is harmless only if they may write it anyway. */
		may_be_sink &= !device->iwarp || is_transient || (pin->slot && pin->rights & P2PRMA_WRITE);
		struct ibv_mr *mr = may_be_sink
					    ? ibv_reg_mr(device->domain, pin->address, pin->length, sink_access(device))
					    : nullptr;
		*local = (struct registration){.next = first, .device = device, .mr = mr, .writable = mr};
		if (!mr && (!may_be_sink || errno == EFAULT))
			local->mr = ibv_reg_mr(device->domain, pin->address, pin->length, 0);
		if (!local->mr)
			report_unpinned(device->path, "a local buffer", pin->length, "is copied");
		store_release(&pin->local, local); /* Pairs with find_local. */
	}
	pthread_mutex_unlock(&pin->registering);
	return local;
}

/* Keeps a hold on the pin if it will do. */
static bool find_local(struct pin *pin, struct device *device, const char *address, size_t length, bool written,
		       uint32_t *lkey)
{
	if (!pin || !pin_hold(pin))
		return false;
	if (!atomic_load(&pin->retired) &&
	    range_fits((uintptr_t)address - (uintptr_t)pin->address, length, pin->length)) {
		const struct registration *local =
			registration_on(load_acquire(&pin->local), device) ?: register_local(pin, device, true, false);
		if (local && local->mr && (local->writable || !written)) {
			*lkey = local->mr->lkey;
			return true;
		}
	}
	pin_release(device->path, pin);
	return false;
}

struct pin *pin_acquire(struct verbs_channel *verbs, char *address, size_t length, bool written, uint32_t *lkey)
{
	struct verbs_path *path = verbs->path;
	struct device *device = verbs->device;
	if (find_local(verbs->recent_pin, device, address, length, written, lkey))
		return verbs->recent_pin;
	pthread_mutex_lock(&path->lock);
	struct pin **found = tfind(&(struct pin){.address = address, .length = length}, &path->pins, compare_ranges);
	struct pin *pin = found ? *found : nullptr;
	struct pin *parent = pin && is_worth_pinning(pin->parent, pin->length, device) ? pin->parent : nullptr;
	pthread_mutex_unlock(&path->lock);
	if (find_local(parent, device, address, length, written, lkey))
		return verbs->recent_pin = parent;
	if (find_local(pin, device, address, length, written, lkey))
		return verbs->recent_pin = pin;

	if (length < TRANSIENT_PIN_MIN || !(pin = pin_new(path, address, length, nullptr, false)))
		return nullptr;
	const struct registration *local = register_local(pin, device, written, true);
	if (local && local->mr && (local->writable || !written)) {
		*lkey = local->mr->lkey;
		return pin;
	}
	pin_release(path, pin);
	return nullptr;
}
