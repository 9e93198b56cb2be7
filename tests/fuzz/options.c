/* SPDX-License-Identifier: BSD-3-Clause */
/* The input as a string of options. It is only parsed: no context is opened with it. */
#include "fuzz.h"

static bool same(const struct options *left, const struct options *right)
{
	return left->paths == right->paths && left->paths_chosen == right->paths_chosen &&
	       left->interface_count == right->interface_count &&
	       !memcmp(left->interfaces, right->interfaces, sizeof(left->interfaces)) &&
	       left->ports.first == right->ports.first && left->ports.last == right->ports.last &&
	       !memcmp(&left->advertised, &right->advertised, sizeof(left->advertised)) &&
	       left->advertised_port == right->advertised_port &&
	       CPU_EQUAL(&left->service_cpus, &right->service_cpus) && left->timeout == right->timeout &&
	       left->log == right->log && left->verbs_depth == right->verbs_depth &&
	       left->verbs_inline == right->verbs_inline && left->verbs_message == right->verbs_message &&
	       left->verbs_reads == right->verbs_reads;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct options options, pasted_options;
	char *text = input_as_text(data, size), *pasted;
	cause_set("%s", "");
	int status = options_read(text, &options);
	if (status) {
		require(status == -EINVAL && *last_cause());
	} else {
		require(options.paths && options.paths < 1U << PATH_COUNT && options.log <= LOG_DEBUG);
		require(options.ports.first <= options.ports.last && options.ports.last <= UINT16_MAX &&
			options.timeout);
		require(options.has_service_cpus == (CPU_COUNT(&options.service_cpus) > 0));
		require(options.advertised.count <= ADDRESS_SET_MAX && options.advertised_port <= UINT16_MAX);
		for (unsigned i = 0; i < options.interface_count; i++)
			require(strlen(options.interfaces[i].name) < IF_NAMESIZE &&
				options.interfaces[i].subnet.bits <= ADDRESS_BITS);
		require(options.verbs_depth >= 8 && options.verbs_message && options.verbs_reads - 1 < UINT8_MAX);
	}
	require(asprintf(&pasted, "%s \r\n", text) > 0);
	require(options_read(pasted, &pasted_options) == status && (status || same(&options, &pasted_options)));
	free(pasted);
	free(text);
	return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
	static const char *const words[] = {
		" paths=shm",
		",tcp",
		", VERBS",
		" interface=lo",
		" log=debug",
		" port=1",
		" timeout=9",
		" verbs_depth=8",
		" verbs_inline=0",
		" verbs_message=4096",
		" verbs_reads=1",
		"-9",
		",10.4.0.0/24",
		",2001:db8::/32",
		" advertise=10.1.0.1:7",
		" advertise=[::1]:7",
		" service_cpus=0-3,8",
		"\xef\xbb\xbf",
	};
	const char *word = words[draw(&seed, array_length(words))];
	return draw(&seed, 4) ? LLVMFuzzerMutate(data, size, max_size)
			      : append(data, size, max_size, word, strlen(word));
}
