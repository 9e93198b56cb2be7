/* SPDX-License-Identifier: BSD-3-Clause */
/* Tests that know a handle's layout. They never change the addresses in one. */
#include "base/handle.h"
#include "harness.h"

#include <stdio.h>

static struct handle fields_of(const struct target *target)
{
	struct handle fields;

	check_ok(handle_decode(&target->handle, &fields));
	return fields;
}

static p2prma_remote *import_fields(p2prma_context *context, struct handle fields)
{
	p2prma_handle handle;

	handle_encode(&fields, &handle);
	return remote_import(context, &handle);
}

Standalone(altered_handles, the_owner_enforces_a_slices_range_and_rights)
{
	require_isolation();
	struct peer *owner = peer_spawn(ASLEEP, NULL);
	p2prma_context *context = context_open(NULL);
	p2prma_queue *queue = queue_open(context);
	size_t length = 16 * KIB;
	unsigned char *contents = pattern(length, 1), *other = pattern(length, 2), *copy = scratch(length);

	for (enum memory memory = ALLOCATED; memory <= REGISTERED; memory++) {
		struct target *parent = target_open_in(owner, memory, length, READ_WRITE, context);
		struct handle wider = fields_of(target_slice(parent, 64, 1000, READ_WRITE, NULL));
		struct handle bolder = fields_of(target_slice(parent, 64, 1000, P2PRMA_READ, NULL));

		target_write(parent, 0, contents, length);
		wider.length = length - 64;
		bolder.flags |= P2PRMA_WRITE;
		p2prma_remote *wide = import_fields(context, wider), *bold = import_fields(context, bolder);
		check(outcome(queue, p2prma_put(queue, wide, 1000, other, 1)) < 0);
		check(outcome(queue, p2prma_put(queue, wide, 1000, other, 8 * KIB)) < 0);
		check(outcome(queue, p2prma_get(queue, wide, 1000, copy, 8 * KIB)) < 0);
		check(outcome(queue, p2prma_fetch_add(queue, wide, 1000, 1, NULL)) < 0);
		check(outcome(queue, p2prma_put(queue, bold, 0, other, 1000)) < 0);
		check(outcome(queue, p2prma_fetch_add(queue, bold, 0, 1, NULL)) < 0);
		check(!memmem(copy, length, contents + 1064, 16));
		target_expect(parent, 0, contents, length);
		check_ok(outcome(queue, p2prma_get(queue, bold, 0, copy, 1000)));
		check_bytes(copy, contents + 64, 1000);
	}
	check_ok(p2prma_context_close(context));
}

/* With a connection made and the region found writable, these take the owner's shortest way. */
Standalone(altered_handles, the_owner_enforces_them_for_short_signals_and_fetch_adds)
{
	require_isolation();
	p2prma_context *context = context_open(NULL);
	p2prma_queue *queue = queue_open(context);
	struct target *parent = target_open_in(peer_spawn(POLLING, NULL), REGISTERED, KIB, READ_WRITE, context);
	struct handle wider = fields_of(target_slice(parent, 0, 64, READ_WRITE, NULL));
	struct handle nosier = fields_of(target_slice(parent, 0, 64, P2PRMA_WRITE, NULL));
	struct handle bolder = fields_of(target_slice(parent, 0, 64, P2PRMA_READ, NULL));
	uint64_t zero = 0, previous = 7;

	wider.length = KIB;
	nosier.flags |= P2PRMA_READ;
	bolder.flags |= P2PRMA_WRITE;
	p2prma_remote *wide = import_fields(context, wider), *nosy = import_fields(context, nosier);
	p2prma_remote *bold = import_fields(context, bolder);
	check_ok(outcome(queue, p2prma_put_signal(queue, wide, 0, &zero, 8, 1)));
	check_ok(outcome(queue, p2prma_put_signal(queue, nosy, 0, &zero, 8, 1)));
	check_eq(outcome(queue, p2prma_fetch_add(queue, wide, 64, 1, &previous)), -ERANGE);
	check_eq(outcome(queue, p2prma_fetch_add(queue, nosy, 0, 1, &previous)), -EACCES);
	check_eq(outcome(queue, p2prma_fetch_add(queue, bold, 0, 1, &previous)), -EACCES);
	check_eq(previous, 7);
	for (size_t offset = 57; offset <= 64; offset += 7) {
		/* The first signal after a failure goes the general way. */
		check_ok(outcome(queue, p2prma_put_signal(queue, wide, 0, &zero, 8, 1)));
		check_eq(outcome(queue, p2prma_put_signal(queue, wide, offset, "12345678", 8, 1)), -ERANGE);
	}
	check_ok(outcome(queue, p2prma_put_signal(queue, wide, 0, &zero, 8, 1)));
	check_eq(outcome(queue, p2prma_put_signal(queue, bold, 0, "x", 1, 1)), -EACCES);
	target_expect(parent, 0, scratch(KIB), KIB);
	check_ok(p2prma_context_close(context));
}

Standalone(altered_handles, another_version_is_named_as_such)
{
	require_isolation();
	struct target mine = {.memory = REGISTERED};
	p2prma_context *context = context_open(NULL);
	char text[P2PRMA_HANDLE_TEXT_SIZE], words[32];
	p2prma_handle parsed;
	p2prma_remote *remote;

	target_create(context, &mine);
	for (int version = HANDLE_VERSION - 1; version <= HANDLE_VERSION + 1; version += 2) {
		mine.handle.bytes[offsetof(struct handle, version)] = version;
		mine.handle.bytes[offsetof(struct handle, checksum)]++; /* Each has its own. */
		check_error(p2prma_remote_import(context, &mine.handle, &remote), EPROTONOSUPPORT);
		snprintf(words, sizeof(words), "has format version %d,", version);
		check_contains(p2prma_last_error(), words);
		check_error(p2prma_handle_describe(&mine.handle, NULL, 0), EPROTONOSUPPORT);
		check_ok(p2prma_handle_format(&mine.handle, text, sizeof(text)));
		check_error(p2prma_handle_parse(text, &parsed), EPROTONOSUPPORT);
	}
	check_ok(p2prma_context_close(context));
}

Standalone(altered_handles, addresses_are_not_read_past_their_room)
{
	require_isolation();
	struct handle fields = {.key = 1, .contact.addresses = {.count = 15, .ipv6 = 0xffe}};
	p2prma_handle handle;
	char text[2048];

	handle_encode(&fields, &handle);
	check(p2prma_handle_describe(&handle, text, sizeof(text)) > 0);
	check(!strcmp(strstr(text, "address:"), "address: 0.0.0.0\naddress: ::\naddress: ::\n"));
}

Standalone(altered_handles, a_description_does_not_depend_on_the_secrets)
{
	require_isolation();
	struct target mine = {.memory = REGISTERED, .length = 8, .rights = READ_WRITE};
	p2prma_context *context = context_open(NULL);
	char before[2048], after[2048];

	target_create(context, &mine);
	int length = p2prma_handle_describe(&mine.handle, before, sizeof(before));
	struct handle fields = fields_of(&mine);
	fields.key = ~fields.key;
	fields.rkey = ~fields.rkey;
	fill_pattern(fields.contact.identity.secret, sizeof(fields.contact.identity.secret), 1);
	handle_encode(&fields, &mine.handle);
	check_eq(p2prma_handle_describe(&mine.handle, after, sizeof(after)), length);
	check_contains(after, before);
	check_ok(p2prma_context_close(context));
}
