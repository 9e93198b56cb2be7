/* SPDX-License-Identifier: BSD-3-Clause */
#include "base/handle.h"

#include "base/options.h"

#include <inttypes.h>
#include <strings.h>

#define TEXT_PREFIX "p2prma-"
static constexpr size_t PREFIX_LENGTH = sizeof(TEXT_PREFIX) - 1;
static constexpr size_t DIGIT_COUNT = 2 * sizeof(p2prma_handle);

/* Sums the products of pairs of words, as UMAC's NH does. It leaves out the version: see handle_decode. */
static always_inline_ uint32_t checksum(const struct handle *fields)
{
	constexpr uint64_t golden_ratio = 0x9e3779b97f4a7c15;
	constexpr uint64_t version_bits = 0xff0000;
	typedef uint64_t word [[gnu::may_alias]];
	const word *words = (const word *)fields;
	uint64_t sum = 0;
#pragma GCC unroll 8
	for (size_t i = 0; i < 16; i += 2) {
		uint64_t left = (i == 0 ? words[i] & ~version_bits : words[i]) + (i + 1) * golden_ratio;
		uint64_t right = (i == 14 ? fields->rkey : words[i + 1]) + (i + 2) * golden_ratio;
		unsigned __int128 product = (unsigned __int128)left * right;
		sum += (uint64_t)product ^ (uint64_t)(product >> 64);
		__asm__("" : "+r"(sum)); /* Or GCC multiplies first and spills the products. */
	}
	return (uint32_t)(sum ^ sum >> 32);
}

void handle_encode(struct handle *fields, p2prma_handle *handle)
{
	fields->magic = HANDLE_MAGIC;
	fields->version = HANDLE_VERSION;
	fields->checksum = checksum(fields);
	memcpy(handle, fields, sizeof(*handle));
}

int handle_decode(const p2prma_handle *handle, struct handle *fields)
{
	if (!handle)
		return fail(EINVAL, "the handle is NULL");
	memcpy(fields, handle, sizeof(*fields));
	if (fields->magic != HANDLE_MAGIC)
		return fail(EBADMSG, "these bytes are not a p2prma handle, or its start is damaged");
	/* Other versions have other checksums. So with this version's, another number can only be damage. */
	bool intact = fields->checksum == checksum(fields);
	if (intact != (fields->version == HANDLE_VERSION))
		return fail(EBADMSG, "the handle is damaged: its checksum is wrong; have the owner send it again");
	if (!intact)
		return fail(EPROTONOSUPPORT,
			    "the handle has format version %u, and this library reads version %u; "
			    "use the same release of p2prma on both sides",
			    fields->version, HANDLE_VERSION);
	if (!fields->key)
		return fail(EBADMSG, "the handle is damaged: it has values that no owner writes");
	return 0;
}

static char *hex_format(char *text, const unsigned char *bytes, size_t count)
{
	static constexpr char digits[] = "0123456789abcdef";
	for (size_t i = 0; i < count; i++) {
		*text++ = digits[bytes[i] >> 4];
		*text++ = digits[bytes[i] & 15];
	}
	*text = '\0';
	return text;
}

char *uuid_format(const struct identity *identity, char text[UUID_TEXT_SIZE])
{
	text = hex_format(text, identity->uuid, 4);
	for (size_t at = 4; at <= 10; at += 2)
		text = hex_format(stpcpy(text, "-"), identity->uuid + at, at < 10 ? 2 : 6);
	return text;
}

int p2prma_handle_format(const p2prma_handle *handle, char *text, size_t size)
{
	if (!handle || !text)
		return fail(EINVAL, "the handle or the room for its text is NULL");
	if (size <= PREFIX_LENGTH + DIGIT_COUNT)
		return fail(EINVAL, "%zu bytes are too few for a handle's text; give it P2PRMA_HANDLE_TEXT_SIZE", size);
	hex_format(stpcpy(text, TEXT_PREFIX), handle->bytes, sizeof(handle->bytes));
	return 0;
}

/* Beside ASCII's, what editors and web pages leave: a byte-order mark, a no-break and a zero-width space. */
static const char *skip_space(const char *text)
{
	for (;;) {
		text += strspn(text, " \t\r\n\v\f");
		if (!strncmp(text, "\xef\xbb\xbf", 3) || !strncmp(text, "\xe2\x80\x8b", 3))
			text += 3;
		else if (!strncmp(text, "\xc2\xa0", 2))
			text += 2;
		else
			return text;
	}
}

static int digit_value(char digit)
{
	int lower = digit | 0x20;
	if (digit >= '0' && digit <= '9')
		return digit - '0';
	return lower >= 'a' && lower <= 'f' ? lower - 'a' + 10 : -1;
}

static int refuse_digit(const char *digits, size_t at)
{
	const char *rest = skip_space(digits + at);
	if (!*rest)
		return fail(EBADMSG, "the handle is cut short: it has %zu of its %zu digits", at, DIGIT_COUNT);
	if (rest != digits + at)
		return fail(EBADMSG, "the handle is broken by white space after %zu of its %zu digits; join the parts",
			    at, DIGIT_COUNT);
	return fail(EBADMSG, "the handle is damaged: its character %zu is not a hexadecimal digit",
		    PREFIX_LENGTH + at + 1);
}

int p2prma_handle_parse(const char *text, p2prma_handle *handle)
{
	if (!text || !handle)
		return fail(EINVAL, "the text or the handle is NULL");
	text = skip_space(text);
	if (!*text)
		return fail(EBADMSG, "the handle's text is empty");
	if (!strncmp(text, "\xff\xfe", 2) || !strncmp(text, "\xfe\xff", 2))
		return fail(EBADMSG, "the handle's text is in UTF-16; save it as UTF-8");
	if (strncasecmp(text, TEXT_PREFIX, PREFIX_LENGTH) != 0)
		return fail(EBADMSG, "the text is not a whole handle: one starts with " TEXT_PREFIX ", unquoted");
	const char *digits = text + PREFIX_LENGTH;
	p2prma_handle parsed = {};
	for (size_t i = 0; i < DIGIT_COUNT; i++) {
		int value = digit_value(digits[i]);
		if (value < 0)
			return refuse_digit(digits, i);
		parsed.bytes[i / 2] = (unsigned char)(parsed.bytes[i / 2] << 4 | value);
	}
	if (*skip_space(digits + DIGIT_COUNT))
		return fail(EBADMSG, "there is more text after the handle's %zu digits", DIGIT_COUNT);
	struct handle fields;
	int status = handle_decode(&parsed, &fields);
	if (!status)
		*handle = parsed;
	return status;
}

int p2prma_handle_describe(const p2prma_handle *handle, char *text, size_t size)
{
	static const char *const rights[] = {"none", "read", "write", "read, write"};
	static const char *const kinds[] = {"registered", "CUDA pinned", "CUDA device", "CUDA managed"};
	if (!text && size)
		return fail(EINVAL, "the room for the text is NULL");
	struct handle fields;
	int status = handle_decode(handle, &fields);
	if (status)
		return status;
	const struct contact *contact = &fields.contact;
	char name[INET6_ADDRSTRLEN];
	struct text out = {text, size, 0};
	uuid_format(&contact->identity, name);
	text_add(&out, "version: %u\nowner: %s\nlength: %" PRIu64 "\nrights: %s\n", fields.version, name, fields.length,
		 rights[fields.flags & RIGHTS_MASK]);
	const char *memory =
		fields.flags & HANDLE_SHARED ? "registered, with shared pages" : kinds[handle_kind(fields.flags)];
	text_add(&out, "memory: %s%s\npaths:", fields.flags & HANDLE_ALLOCATED ? "allocated" : memory,
		 fields.flags & HANDLE_PINNED ? ", pinned for RDMA" : "");
	for (int path = 0; path < PATH_COUNT; path++)
		if (contact->paths >> path & 1)
			text_add(&out, " %s", path_names[path]);
	text_add(&out, "\n");
	struct address address;
	for (unsigned i = 0; address_set_get(&contact->addresses, i, &address); i++)
		text_add(&out, "address: %s%s\n", address_format(&address, name),
			 contact->addresses.rdma >> i & 1 ? " (RDMA)" : "");
	if (contact->verbs_port)
		text_add(&out, "verbs port: %u\n", contact->verbs_port);
	if (contact->tcp_port)
		text_add(&out, "tcp port: %u\n", contact->tcp_port);
	return (int)out.length;
}
