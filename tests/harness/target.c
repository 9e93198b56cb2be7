/* SPDX-License-Identifier: BSD-3-Clause */
/* A region in another process, which the test can also see through that process's own eyes. */
#include "harness.h"

#include <sys/mman.h>

/* Leaves partial pages at both ends of most regions. */
#define OFFSET_IN_PAGE 1000

struct question {
	p2prma_region *region;
	uint64_t value;
};

struct slicing {
	struct target target;
	size_t offset;
};

[[gnu::weak]] void AnnotateBenignRaceSized(const char *file, int line, const volatile void *start, size_t length,
					   const char *reason);

void target_create(p2prma_context *context, struct target *target)
{
	if (target->memory == ALLOCATED) {
		check_ok(p2prma_region_alloc(context, target->length, target->rights, &target->region));
	} else {
		unsigned flags = target->rights | (target->memory == SHARED_PAGES ? P2PRMA_SHARE_PAGES : 0);
		char *pages = mmap(NULL, OFFSET_IN_PAGE + target->length, PROT_READ | PROT_WRITE,
				   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

		check(pages != MAP_FAILED);
		check_ok(p2prma_region_register(context, pages + OFFSET_IN_PAGE, target->length, flags,
						&target->region));
	}
	target->data = p2prma_region_data(target->region);
	check_ok(p2prma_region_export(target->region, &target->handle));
	if (AnnotateBenignRaceSized)
		AnnotateBenignRaceSized(__FILE__, __LINE__, target->data, target->length,
					"ordered through another process, which ThreadSanitizer can't see");
}

static void create(struct peer *self, void *target)
{
	target_create(self->context, target);
}

static struct target *keep(const struct target *made, p2prma_context *importer)
{
	struct target *target = scratch(sizeof(*target));

	*target = *made;
	target->remote = importer ? remote_import(importer, &target->handle) : NULL;
	return target;
}

struct target *target_open_in(struct peer *owner, enum memory memory, size_t length, unsigned rights,
			      p2prma_context *importer)
{
	struct target target = {.owner = owner, .memory = memory, .length = length, .rights = rights};

	peer_call(owner, create, &target);
	return keep(&target, importer);
}

struct target *target_open(struct rig *rig, size_t length, unsigned rights)
{
	return target_open_in(rig->owner, rig->memory, length, rights, rig->context);
}

static void slice(struct peer *self, void *argument)
{
	struct slicing *slicing = argument;
	struct target *target = &slicing->target;

	check_ok(p2prma_region_slice(target->region, slicing->offset, target->length, target->rights, &target->region));
	target->data = p2prma_region_data(target->region);
	check_ok(p2prma_region_export(target->region, &target->handle));
}

struct target *target_slice(struct target *parent, size_t offset, size_t length, unsigned rights,
			    p2prma_context *importer)
{
	struct slicing slicing = {*parent, offset};

	slicing.target.length = length;
	slicing.target.rights = rights;
	peer_call(parent->owner, slice, &slicing);
	return keep(&slicing.target, importer);
}

void target_write(struct target *target, size_t offset, const void *bytes, size_t length)
{
	peer_write(target->owner, target->data + offset, bytes, length);
}

void target_read(struct target *target, size_t offset, void *bytes, size_t length)
{
	peer_read(target->owner, target->data + offset, bytes, length);
}

void target_expect_at(const char *file, int line, struct target *target, size_t offset, const void *bytes,
		      size_t length)
{
	void *actual = malloc(length + 1);

	target_read(target, offset, actual, length);
	check_bytes_at(file, line, actual, bytes, length);
	free(actual);
}

static uint64_t ask(struct target *target, peer_function *function, uint64_t value)
{
	struct question question = {target->region, value};

	peer_call(target->owner, function, &question);
	return question.value;
}

static void read_signal(struct peer *self, void *argument)
{
	struct question *question = argument;

	question->value = p2prma_signal_read(question->region);
}

uint64_t target_signal(struct target *target)
{
	return ask(target, read_signal, 0);
}

static void wait_for_signal(struct peer *self, void *argument)
{
	struct question *question = argument;

	await_signal(self->context, self->activity, question->region, question->value);
}

void target_await_signal(struct target *target, uint64_t at_least)
{
	ask(target, wait_for_signal, at_least);
}

static void release(struct peer *self, void *argument)
{
	struct question *question = argument;

	question->value = p2prma_region_release(question->region);
}

int target_release(struct target *target)
{
	return (int)ask(target, release, 0);
}
