/* SPDX-License-Identifier: BSD-3-Clause */
/* Handles as bytes and as text. Those that get altered are made where loopback is the only network. */
#include "harness.h"

#include <ctype.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

struct sample {
	p2prma_context *context;
	struct target target;
	char text[P2PRMA_HANDLE_TEXT_SIZE];
};

static struct sample make_sample(void)
{
	struct sample sample = {
		context_open(NULL), {.memory = REGISTERED, .length = 123457, .rights = P2PRMA_READ}, ""};

	target_create(sample.context, &sample.target);
	check_ok(p2prma_handle_format(&sample.target.handle, sample.text, sizeof(sample.text)));
	return sample;
}

Standalone(handles, text_is_one_safe_word_that_survives_pasting)
{
	static const char *const wrappings[][2] = {{"", ""}, {"  ", " \t"}, {"\n", "\r\n"}, {"\xef\xbb\xbf", "\r\n"}};
	struct sample sample = make_sample();
	char pasted[2 * P2PRMA_HANDLE_TEXT_SIZE];
	p2prma_handle handle;

	check_eq(strspn(sample.text, "abcdefghijklmnopqrstuvwxyz0123456789-"), strlen(sample.text));
	for (int upper = 0; upper < 2; upper++) {
		for (size_t i = 0; i < COUNT_OF(wrappings); i++) {
			snprintf(pasted, sizeof(pasted), "%s%s%s", wrappings[i][0], sample.text, wrappings[i][1]);
			memset(&handle, 0, sizeof(handle));
			check_ok(p2prma_handle_parse(pasted, &handle));
			check_bytes(&handle, &sample.target.handle, sizeof(handle));
		}
		for (char *letter = sample.text; *letter; letter++)
			*letter = toupper(*letter);
	}
	size_t length = strlen(sample.text);
	plant_error();
	check(p2prma_handle_format(&handle, scratch(length), length) < 0);
	check(error_is_new());
	check_ok(p2prma_handle_format(&handle, scratch(length + 1), length + 1));
	check_ok(p2prma_context_close(sample.context));
}

Standalone(handles, damaged_text_is_refused)
{
	isolate_network();
	struct sample sample = make_sample();
	size_t length = strlen(sample.text);
	char text[2 * P2PRMA_HANDLE_TEXT_SIZE];
	p2prma_handle handle;

	for (size_t at = 0; at < length; at++) {
		snprintf(text, sizeof(text), "%.*s", (int)at, sample.text);
		check_error(p2prma_handle_parse(text, &handle), EBADMSG);
		snprintf(text, sizeof(text), "%.*s?%s", (int)at, sample.text, sample.text + at + 1);
		check_error(p2prma_handle_parse(text, &handle), EBADMSG);
	}
	snprintf(text, sizeof(text), "%s00", sample.text);
	check_error(p2prma_handle_parse(text, &handle), EBADMSG);
	snprintf(text, sizeof(text), "%s and more", sample.text);
	check_error(p2prma_handle_parse(text, &handle), EBADMSG);
	sample.text[length / 2] = sample.text[length / 2] == '0' ? '1' : '0';
	check_error(p2prma_handle_parse(sample.text, &handle), EBADMSG);
	check_ok(p2prma_context_close(sample.context));
}

Standalone(handles, every_flipped_bit_is_noticed)
{
	isolate_network();
	struct sample sample = make_sample();
	p2prma_remote *remote;

	for (size_t bit = 0; bit < 8 * sizeof(p2prma_handle); bit++) {
		p2prma_handle handle = sample.target.handle;

		handle.bytes[bit / 8] ^= 1 << bit % 8;
		check_error(p2prma_remote_import(sample.context, &handle, &remote), EBADMSG);
		check_error(p2prma_handle_describe(&handle, NULL, 0), EBADMSG);
	}
	check_error(p2prma_remote_import(sample.context, &(p2prma_handle){0}, &remote), EBADMSG);
	check_ok(p2prma_context_close(sample.context));
}

Standalone(handles, are_stable_for_a_region_and_differ_between_registrations)
{
	struct sample sample = make_sample();
	struct target *target = &sample.target;
	p2prma_handle again;

	memset(&again, 0xa5, sizeof(again));
	check_ok(p2prma_region_export(target->region, &again));
	check_bytes(&again, &target->handle, sizeof(again));
	check_ok(p2prma_region_release(target->region));
	check_ok(p2prma_region_register(sample.context, target->data, target->length, target->rights, &target->region));
	check_ok(p2prma_region_export(target->region, &again));
	check(memcmp(&again, &target->handle, sizeof(again)));
	check_ok(p2prma_context_close(sample.context));
}

Standalone(handles, a_description_has_the_facts_and_is_cut_to_fit)
{
	struct sample sample = make_sample();
	char whole[2048], part[10];
	int length = p2prma_handle_describe(&sample.target.handle, whole, sizeof(whole));

	check_eq(length, strlen(whole));
	check_contains(whole, "123457");
	check_contains(whole, "read");
	check(!strstr(whole, "write"));
	check_eq(p2prma_handle_describe(&sample.target.handle, part, sizeof(part)), length);
	check_eq(strlen(part), sizeof(part) - 1);
	check_ok(p2prma_context_close(sample.context));
}

static thread_local size_t receives;

/* Takes the place of the C library's, with which an export looks for news of addresses. */
ssize_t recv(int fd, void *bytes, size_t length, int flags)
{
	receives++;
	return syscall(SYS_recvfrom, fd, bytes, length, flags, NULL, NULL);
}

Standalone(handles, steady_exports_stop_asking_the_kernel)
{
	struct sample sample = make_sample();
	int64_t deadline = now_ms() + PATIENCE_MS;

	check_eq(receives > 0, !on_path("shm"));
	do {
		check_le(now_ms(), deadline);
		receives = 0;
		/* For more than two of the service thread's rounds. */
		for (int64_t end = now_ms() + 1200; now_ms() < end && !receives; usleep(100))
			check_ok(p2prma_region_export(sample.target.region, &sample.target.handle));
	} while (receives);
	check_ok(p2prma_context_close(sample.context));
}
