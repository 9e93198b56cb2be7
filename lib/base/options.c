/* SPDX-License-Identifier: BSD-3-Clause */
#include "base/options.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#define SPACES " \t\r\n\v\f"
static constexpr int WORDS_MAX = 4096;

const char *const path_names[PATH_COUNT] = {"shm", "verbs", "tcp"};

struct setting {
	const char *name, *variable;
	/* Takes the value or, for a list, each item. Without it, the value is a number. */
	int (*parse)(const char *value, struct options *options);
	bool is_list;
	size_t field, size; /* What a new value replaces. */
	unsigned least, most;
};

/* Its index, or -1. */
static int find_word(const char *word, const char *const *words, int count)
{
	while (count-- && strcasecmp(word, words[count]))
		;
	return count;
}

static char *trim(char *text)
{
	text += strspn(text, SPACES);
	for (size_t length = strlen(text); length && strchr(SPACES, text[length - 1]); length--)
		text[length - 1] = '\0';
	return text;
}

/* Ends trimmed text at its first `separator`, and gives what follows that, or null. Both parts are trimmed. */
static char *split(char *text, const char *separator)
{
	trim(strsep(&text, separator));
	return text ? trim(text) : nullptr;
}

static int parse_number(const char *value, unsigned least, unsigned most, unsigned *parsed)
{
	char *end;
	unsigned long number = strtoul(value, &end, 10);
	if (!isdigit((unsigned char)*value) || *end || number < least || number > most)
		return fault(EINVAL, "\"%s\" is not a whole number from %u to %u", value, least, most);
	*parsed = (unsigned)number;
	return 0;
}

static int parse_range(const char *value, unsigned most, struct range *range)
{
	char *first = strdupa(value), *last = split(first, "-") ?: first;
	if (parse_number(first, 0, most, &range->first) || parse_number(last, range->first, most, &range->last))
		return fault(EINVAL, "\"%s\" is neither a number up to %u nor a rising range like 10-15", value, most);
	return 0;
}

static int parse_path(const char *name, struct options *options)
{
	int path = find_word(name, path_names, PATH_COUNT);
	if (path < 0)
		return fault(EINVAL, "there is no path \"%s\"; choose from shm, verbs and tcp", name);
	options->paths |= 1U << path;
	options->paths_chosen = true;
	return 0;
}

static int parse_interface(const char *item, struct options *options)
{
	struct interface_choice choice = {};
	char *name = strdupa(item), *prefix = split(name, "/");
	if (address_parse(name, &choice.subnet.address)) {
		unsigned most = address_is_v4(&choice.subnet.address) ? 32 : ADDRESS_BITS, bits = most;
		if (prefix && parse_number(prefix, 0, most, &bits))
			return fault(EINVAL, "in the subnet \"%s\", %s", item, last_cause());
		choice.subnet.bits = ADDRESS_BITS - most + bits;
	} else if (prefix || !*name || snprintf(choice.name, IF_NAMESIZE, "%s", name) >= IF_NAMESIZE) {
		return fault(EINVAL, "\"%s\" is neither an interface's name nor a subnet like 10.4.0.0/24", item);
	}
	if (options->interface_count == array_length(options->interfaces))
		return fault(EINVAL, "the list is longer than %u; name a subnet instead", options->interface_count);
	options->interfaces[options->interface_count++] = choice;
	return 0;
}

static int parse_device(const char *name, struct options *options)
{
	if (options->device_count == array_length(options->devices))
		return fault(EINVAL, "the list is longer than %u", options->device_count);
	char *device = options->devices[options->device_count++];
	if (!*name || snprintf(device, sizeof(*options->devices), "%s", name) >= (int)sizeof(*options->devices))
		return fault(EINVAL, "\"%.200s\" is not the name of an RDMA device, like mlx5_0", name);
	return 0;
}

static int parse_ports(const char *value, struct options *options)
{
	int status = parse_range(value, UINT16_MAX, &options->ports);
	if (!status && !options->ports.first && options->ports.last)
		return fault(EINVAL, "the range \"%s\" has port 0, which means any", value);
	return status;
}

/* ADDRESS, ADDRESS:PORT, [ADDRESS] or [ADDRESS]:PORT. */
static int parse_advertised(const char *item, struct options *options)
{
	char *host = strdupa(item), *bracketed = split(host, "["), *port = nullptr;
	struct address address;
	bool well_formed = true;
	if (bracketed) {
		char *after = split(bracketed, "]");
		port = after ? split(after, ":") : nullptr;
		well_formed = !*host && after && !*after;
		host = bracketed;
	} else if (!address_parse(host, &address)) {
		port = split(host, ":");
	}
	if (!well_formed || !address_parse(host, &address) || !strcmp(host, "0.0.0.0") || !strcmp(host, "::"))
		return fault(EINVAL, "\"%s\" is not a host's IP address, like 10.1.0.1 or [2001:db8::1]:7000", item);
	unsigned number = 0;
	if (port && parse_number(port, 1, UINT16_MAX, &number))
		return fault(EINVAL, "the port %s", last_cause());
	if (options->advertised.count && number != options->advertised_port)
		return fault(EINVAL, "\"%s\" needs the same port as the address before it", item);
	options->advertised_port = number;
	if (address_set_add(&options->advertised, &address) < 0)
		return fault(EINVAL, "a handle has no room left for \"%s\"", item);
	return 0;
}

static int parse_cpus(const char *item, struct options *options)
{
	struct range cpus;
	if (parse_range(item, CPU_SETSIZE - 1, &cpus))
		return -EINVAL;
	for (unsigned cpu = cpus.first; cpu <= cpus.last; cpu++)
		CPU_SET(cpu, &options->service_cpus);
	options->has_service_cpus = true;
	return 0;
}

static int parse_log(const char *value, struct options *options)
{
	static const char *const levels[] = {"off", "warn", "info", "debug"};
	int level = find_word(value, levels, array_length(levels));
	if (level < 0)
		return fault(EINVAL, "there is no level \"%s\"; choose from off, warn, info and debug", value);
	options->log = (enum log_level)level;
	return 0;
}

static int parse_departures(const char *value, struct options *options)
{
	int on = find_word(value, (const char *const[]){"off", "on"}, 2);
	options->departures = on > 0;
	return on < 0 ? fault(EINVAL, "\"%s\" is neither on nor off", value) : 0;
}

#define FIELD(name) .field = offsetof(struct options, name), .size = sizeof((struct options){}.name)

static const struct setting settings[] = {
	{"paths", "P2PRMA_PATHS", parse_path, .is_list = true, FIELD(paths)},
	{"interface", "P2PRMA_INTERFACE", parse_interface, .is_list = true, FIELD(interface_count)},
	{"device", "P2PRMA_DEVICE", parse_device, .is_list = true, FIELD(device_count)},
	{"tos", "P2PRMA_TOS", FIELD(tos), 0, UINT8_MAX},
	{"port", "P2PRMA_PORT", parse_ports, FIELD(ports)},
	{"advertise", "P2PRMA_ADVERTISE", parse_advertised, .is_list = true, FIELD(advertised)},
	{"service_cpus", "P2PRMA_SERVICE_CPUS", parse_cpus, .is_list = true, FIELD(service_cpus)},
	{"departures", "P2PRMA_DEPARTURES", parse_departures, FIELD(departures)},
	{"log", "P2PRMA_LOG", parse_log, FIELD(log)},
	{"timeout", "P2PRMA_TIMEOUT", FIELD(timeout), 1, 86400},
	{"verbs_depth", "P2PRMA_VERBS_DEPTH", FIELD(verbs_depth), 8, 4096},
	{"verbs_inline", "P2PRMA_VERBS_INLINE", FIELD(verbs_inline), 0, 1024},
	{"verbs_message", "P2PRMA_VERBS_MESSAGE", FIELD(verbs_message), 4096, 1U << 30},
	{"verbs_reads", "P2PRMA_VERBS_READS", FIELD(verbs_reads), 1, 255},
};

static int apply(const struct setting *setting, char *value, struct options *options)
{
	void *field = memset((char *)options + setting->field, 0, setting->size);
	if (!setting->parse)
		return parse_number(value, setting->least, setting->most, field);
	for (char *rest; setting->is_list && (rest = split(value, ",")); value = rest)
		if (setting->parse(value, options))
			return -EINVAL;
	return setting->parse(value, options);
}

static int apply_word(const char *name, char *value, struct options *options)
{
	for (const struct setting *setting = settings; setting < settings + array_length(settings); setting++) {
		if (strcasecmp(name, setting->name))
			continue;
		if (!value)
			return fault(EINVAL, "option %s needs a value, as in %s=VALUE", setting->name, setting->name);
		if (apply(setting, value, options))
			return fault(EINVAL, "option %s: %s", setting->name, last_cause());
		return 0;
	}
	char names[256];
	struct text known = {names, sizeof(names), 0};
	for (size_t i = 0; i < array_length(settings); i++)
		text_add(&known, "%s%s", i ? ", " : "", settings[i].name);
	return fault(EINVAL, "unknown option \"%.200s\"; the options are %s", name, names);
}

/* A value ends at white space, unless that stands beside a comma. */
static char *value_end(char *at)
{
	for (;;) {
		char *end = at + strcspn(at, SPACES), *next = end + strspn(end, SPACES);
		if (!*next || end == at || (end[-1] != ',' && *next != ','))
			return end;
		at = next;
	}
}

static int apply_words(const char *words, struct options *options)
{
	if (strnlen(words, WORDS_MAX + 1) > WORDS_MAX)
		return fault(EINVAL, "the options are longer than %d bytes", WORDS_MAX);
	char *at = strdupa(words);
	if (!strncmp(at, "\xef\xbb\xbf", 3))
		at += 3;
	int status = 0;
	while (!status && *(at += strspn(at, SPACES))) {
		char *name = at, *name_end = at + strcspn(at, SPACES "="),
		     *equals = name_end + strspn(name_end, SPACES);
		char *value = *equals == '=' ? equals + 1 + strspn(equals + 1, SPACES) : nullptr;
		char *end = value ? value_end(value) : name_end;
		at = *end ? end + 1 : end;
		*name_end = *end = '\0';
		status = apply_word(name, value, options);
	}
	return status;
}

int options_read(const char *words, struct options *options)
{
	*options = (struct options){
		.paths = (1U << PATH_COUNT) - 1,
		.tos = NO_TOS,
		.timeout = 30,
		.log = LOG_WARN,
		.verbs_depth = 512,
		.verbs_inline = 128,
		.verbs_message = 1U << 30,
		.verbs_reads = 255,
	};
	for (const struct setting *setting = settings; setting < settings + array_length(settings); setting++) {
		const char *text = secure_getenv(setting->variable) ?: "";
		char *value = trim(strndupa(text, WORDS_MAX));
		if (*value && apply(setting, value, options))
			return fault(EINVAL, "%s: %s", setting->variable, last_cause());
	}
	return words ? apply_words(words, options) : 0;
}
