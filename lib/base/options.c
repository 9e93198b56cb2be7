/* SPDX-License-Identifier: BSD-3-Clause */
#include "base/options.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#define SPACES " \t\r\n\v\f"
static constexpr int WORDS_MAX = 4096;

const char *const path_names[PATH_COUNT] = {"shm", "verbs", "tcp"};

/* Part of a string, with no NUL of its own. */
struct span {
	const char *bytes;
	int length;
};

struct setting {
	const char *name, *variable;
	/* Takes the value or, for a list, each item. Without it, the value is a number. */
	int (*parse)(struct span value, struct options *options);
	bool is_list;
	size_t field, size; /* What a new value replaces. */
	unsigned least, most;
};

static bool span_is(struct span span, const char *word)
{
	return strlen(word) == (size_t)span.length && !strncasecmp(span.bytes, word, (size_t)span.length);
}

static int span_find(struct span span, const char *const *words, int count)
{
	while (count-- && !span_is(span, words[count]))
		;
	return count;
}

static struct span span_trim(const char *start, const char *end)
{
	while (start < end && strchr(SPACES, *start))
		start++;
	while (start < end && strchr(SPACES, end[-1]))
		end--;
	return (struct span){start, (int)(end - start)};
}

/* Leaves in `span` what comes before the first `separator`, and gives what follows it. False if there is none. */
static bool span_split(struct span *span, char separator, struct span *rest)
{
	const char *end = span->bytes + span->length, *at = memchr(span->bytes, separator, (size_t)span->length);
	if (at) {
		*span = span_trim(span->bytes, at);
		*rest = span_trim(at + 1, end);
	}
	return at;
}

static bool span_to_address(struct span span, struct address *address)
{
	char text[INET6_ADDRSTRLEN];
	return snprintf(text, sizeof(text), "%.*s", span.length, span.bytes) < (int)sizeof(text) &&
	       address_parse(text, address);
}

static int parse_number(struct span value, unsigned least, unsigned most, unsigned *parsed)
{
	char *end;
	unsigned long number = strtoul(value.bytes, &end, 10);
	if (!value.length || !isdigit((unsigned char)*value.bytes) || end != value.bytes + value.length ||
	    number < least || number > most)
		return fault(EINVAL, "\"%.*s\" is not a whole number from %u to %u", value.length, value.bytes, least,
			     most);
	*parsed = (unsigned)number;
	return 0;
}

static int parse_range(struct span value, unsigned most, struct range *range)
{
	struct span first = value, last = value;
	span_split(&first, '-', &last);
	if (parse_number(first, 0, most, &range->first) || parse_number(last, range->first, most, &range->last))
		return fault(EINVAL, "\"%.*s\" is neither a number up to %u nor a rising range like 10-15",
			     value.length, value.bytes, most);
	return 0;
}

static int parse_path(struct span name, struct options *options)
{
	int path = span_find(name, path_names, PATH_COUNT);
	if (path < 0)
		return fault(EINVAL, "there is no path \"%.*s\"; choose from shm, verbs and tcp", name.length,
			     name.bytes);
	options->paths |= 1U << path;
	options->paths_chosen = true;
	return 0;
}

static int parse_interface(struct span item, struct options *options)
{
	struct interface_choice choice = {};
	struct span name = item, prefix;
	bool has_prefix = span_split(&name, '/', &prefix);
	if (span_to_address(name, &choice.subnet.address)) {
		unsigned most = address_is_v4(&choice.subnet.address) ? 32 : ADDRESS_BITS, bits = most;
		if (has_prefix && parse_number(prefix, 0, most, &bits))
			return fault(EINVAL, "in the subnet \"%.*s\", %s", item.length, item.bytes, last_cause());
		choice.subnet.bits = ADDRESS_BITS - most + bits;
	} else if (has_prefix || !name.length ||
		   snprintf(choice.name, IF_NAMESIZE, "%.*s", name.length, name.bytes) >= IF_NAMESIZE) {
		return fault(EINVAL, "\"%.*s\" is neither an interface's name nor a subnet like 10.4.0.0/24",
			     item.length, item.bytes);
	}
	if (options->interface_count == array_length(options->interfaces))
		return fault(EINVAL, "the list is longer than %u; name a subnet instead", options->interface_count);
	options->interfaces[options->interface_count++] = choice;
	return 0;
}

static int parse_ports(struct span value, struct options *options)
{
	int status = parse_range(value, UINT16_MAX, &options->ports);
	if (!status && !options->ports.first && options->ports.last)
		return fault(EINVAL, "the range \"%.*s\" has port 0, which means any", value.length, value.bytes);
	return status;
}

/* ADDRESS, ADDRESS:PORT, [ADDRESS] or [ADDRESS]:PORT. */
static int parse_advertised(struct span item, struct options *options)
{
	struct span host = item, before = item, port;
	struct address address;
	bool has_port = false, well_formed = true;
	if (span_split(&before, '[', &host)) {
		struct span after = {};
		well_formed = !before.length && span_split(&host, ']', &after);
		has_port = well_formed && span_split(&after, ':', &port);
		well_formed &= !after.length;
	} else if (!span_to_address(item, &address)) {
		has_port = span_split(&host, ':', &port);
	}
	if (!well_formed || !span_to_address(host, &address) || span_is(host, "0.0.0.0") || span_is(host, "::"))
		return fault(EINVAL, "\"%.*s\" is not a host's IP address, like 10.1.0.1 or [2001:db8::1]:7000",
			     item.length, item.bytes);
	unsigned number = 0;
	if (has_port && parse_number(port, 1, UINT16_MAX, &number))
		return fault(EINVAL, "the port %s", last_cause());
	if (options->advertised.count && number != options->advertised_port)
		return fault(EINVAL, "\"%.*s\" needs the same port as the address before it", item.length, item.bytes);
	options->advertised_port = number;
	if (address_set_add(&options->advertised, &address) < 0)
		return fault(EINVAL, "a handle has no room left for \"%.*s\"", item.length, item.bytes);
	return 0;
}

static int parse_cpus(struct span item, struct options *options)
{
	struct range cpus;
	if (parse_range(item, CPU_SETSIZE - 1, &cpus))
		return -EINVAL;
	for (unsigned cpu = cpus.first; cpu <= cpus.last; cpu++)
		CPU_SET(cpu, &options->service_cpus);
	options->has_service_cpus = true;
	return 0;
}

static int parse_log(struct span value, struct options *options)
{
	static const char *const levels[] = {"off", "warn", "info", "debug"};
	int level = span_find(value, levels, array_length(levels));
	if (level < 0)
		return fault(EINVAL, "there is no level \"%.*s\"; choose from off, warn, info and debug", value.length,
			     value.bytes);
	options->log = (enum log_level)level;
	return 0;
}

#define FIELD(name) .field = offsetof(struct options, name), .size = sizeof((struct options){}.name)

static const struct setting settings[] = {
	{"paths", "P2PRMA_PATHS", parse_path, .is_list = true, FIELD(paths)},
	{"interface", "P2PRMA_INTERFACE", parse_interface, .is_list = true, FIELD(interface_count)},
	{"port", "P2PRMA_PORT", parse_ports, FIELD(ports)},
	{"advertise", "P2PRMA_ADVERTISE", parse_advertised, .is_list = true, FIELD(advertised)},
	{"service_cpus", "P2PRMA_SERVICE_CPUS", parse_cpus, .is_list = true, FIELD(service_cpus)},
	{"log", "P2PRMA_LOG", parse_log, FIELD(log)},
	{"timeout", "P2PRMA_TIMEOUT", FIELD(timeout), 1, 86400},
	{"verbs_depth", "P2PRMA_VERBS_DEPTH", FIELD(verbs_depth), 8, 4096},
	{"verbs_inline", "P2PRMA_VERBS_INLINE", FIELD(verbs_inline), 0, 1024},
	{"verbs_message", "P2PRMA_VERBS_MESSAGE", FIELD(verbs_message), 4096, 1U << 30},
	{"verbs_reads", "P2PRMA_VERBS_READS", FIELD(verbs_reads), 1, 255},
};

static int apply(const struct setting *setting, struct span value, struct options *options)
{
	void *field = memset((char *)options + setting->field, 0, setting->size);
	if (!setting->parse)
		return parse_number(value, setting->least, setting->most, field);
	for (struct span rest; setting->is_list && span_split(&value, ',', &rest); value = rest)
		if (setting->parse(value, options))
			return -EINVAL;
	return setting->parse(value, options);
}

static int apply_word(struct span name, struct span value, bool has_value, struct options *options)
{
	for (const struct setting *setting = settings; setting < settings + array_length(settings); setting++) {
		if (!span_is(name, setting->name))
			continue;
		if (!has_value)
			return fault(EINVAL, "option %s needs a value, as in %s=VALUE", setting->name, setting->name);
		if (apply(setting, value, options))
			return fault(EINVAL, "option %s: %s", setting->name, last_cause());
		return 0;
	}
	char names[200];
	struct text known = {names, sizeof(names), 0};
	for (size_t i = 0; i < array_length(settings); i++)
		text_add(&known, "%s%s", i ? ", " : "", settings[i].name);
	return fault(EINVAL, "unknown option \"%.*s\"; the options are %s", MIN(name.length, 200), name.bytes, names);
}

/* A value ends at white space, unless that stands beside a comma. */
static const char *value_end(const char *at)
{
	for (;;) {
		const char *end = at + strcspn(at, SPACES), *next = end + strspn(end, SPACES);
		if (!*next || end == at || (end[-1] != ',' && *next != ','))
			return end;
		at = next;
	}
}

static int apply_words(const char *at, struct options *options)
{
	if (strnlen(at, WORDS_MAX + 1) > WORDS_MAX)
		return fault(EINVAL, "the options are longer than %d bytes", WORDS_MAX);
	if (!strncmp(at, "\xef\xbb\xbf", 3))
		at += 3;
	while (*(at += strspn(at, SPACES))) {
		struct span name = {at, (int)strcspn(at, SPACES "=")};
		at += name.length;
		at += strspn(at, SPACES);
		bool has_value = *at == '=';
		at += has_value;
		at += strspn(at, SPACES);
		struct span value = span_trim(at, value_end(at));
		int status = apply_word(name, value, has_value, options);
		if (status)
			return status;
		at = value.bytes + value.length;
	}
	return 0;
}

int options_read(const char *words, struct options *options)
{
	*options = (struct options){
		.paths = (1U << PATH_COUNT) - 1,
		.timeout = 30,
		.log = LOG_WARN,
		.verbs_depth = 512,
		.verbs_inline = 128,
		.verbs_message = 1U << 30,
		.verbs_reads = 255,
	};
	for (const struct setting *setting = settings; setting < settings + array_length(settings); setting++) {
		const char *text = secure_getenv(setting->variable) ?: "";
		struct span value = span_trim(text, text + strnlen(text, WORDS_MAX));
		if (value.length && apply(setting, value, options))
			return fault(EINVAL, "%s: %s", setting->variable, last_cause());
	}
	return words ? apply_words(words, options) : 0;
}
