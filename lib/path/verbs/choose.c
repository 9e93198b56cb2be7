/* SPDX-License-Identifier: BSD-3-Clause */
/* Finds the RDMA device behind each address, and ranks the devices: the nearest first, and equals in turn. */
#include "base/descriptor.h"
#include "path/verbs/verbs.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/un.h>

constexpr unsigned LOCAL_DISTANCE = 10;
constexpr unsigned UNKNOWN_DISTANCE = 255; /* As in ACPI's table. */
constexpr unsigned TURNS_MAX = 4096;

/* The number with that index in a file of sysfs. */
static long read_number(const char *folder, const char *name, long index, long otherwise)
{
	char path[IBV_SYSFS_PATH_MAX + 32], line[4096], *at = line, *end;
	snprintf(path, sizeof(path), "%s/%s", folder, name);
	FILE *file = fopen(path, "re");
	if (!file)
		return otherwise;
	long number = otherwise;
	for (bool more = fgets(line, sizeof(line), file); more && index-- >= 0; at = end) {
		number = strtol(at, &end, 10);
		more = end != at;
		number = more ? number : otherwise;
	}
	fclose(file);
	return number;
}

/* Null if the device option leaves it out. */
static struct candidate *find_candidate(struct verbs_path *path, struct ibv_device *device)
{
	const struct options *options = &path->path.host->options;
	struct candidate candidate = {.numa_node = (int)read_number(device->ibdev_path, "device/numa_node", 0, -1)};
	snprintf(candidate.name, sizeof(candidate.name), "%s", ibv_get_device_name(device));
	for (unsigned i = 0; i < path->candidate_count; i++)
		if (!strcmp(path->candidates[i].name, candidate.name))
			return &path->candidates[i];
	while (candidate.distance < options->device_count &&
	       strcasecmp(options->devices[candidate.distance], candidate.name))
		candidate.distance++;
	if (path->candidate_count == DEVICES_MAX ||
	    (options->device_count && candidate.distance == options->device_count))
		return nullptr;
	if (!options->device_count) {
		char node[64];
		snprintf(node, sizeof(node), "/sys/devices/system/node/node%u", path->numa_node);
		candidate.distance =
			candidate.numa_node < 0 || candidate.numa_node == (int)path->numa_node
				? LOCAL_DISTANCE
				: (unsigned)read_number(node, "distance", candidate.numa_node, UNKNOWN_DISTANCE);
	}
	path->candidates[path->candidate_count] = candidate;
	return &path->candidates[path->candidate_count++];
}

/* Contexts on one NUMA node each hold the lowest free number, as the name of a socket that nobody can connect to. */
static void take_turn(struct verbs_path *path)
{
	path->turn_fd = descriptor_own(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
	for (; path->turn < TURNS_MAX; path->turn++) {
		struct sockaddr_un name = {.sun_family = AF_UNIX};
		snprintf(name.sun_path + 1, sizeof(name.sun_path) - 1, "p2prma-node%u-turn%u", path->numa_node,
			 path->turn);
		if (!bind(path->turn_fd, (struct sockaddr *)&name, sizeof(name)) || errno != EADDRINUSE)
			return;
	}
}

/* How many devices come before it. `equals` counts itself too. */
static unsigned rank_of(struct verbs_path *path, const struct candidate *candidate, unsigned *equals)
{
	unsigned nearer = 0, place = 0;
	*equals = 1;
	for (const struct candidate *other = path->candidates; other < path->candidates + path->candidate_count;
	     other++) {
		bool equal = other != candidate && other->distance == candidate->distance;
		nearer += other->distance < candidate->distance;
		place += equal && strcmp(other->name, candidate->name) < 0;
		*equals += equal;
	}
	if (*equals > 1 && path->turn_fd < 0)
		take_turn(path);
	return nearer + (place + *equals - path->turn % *equals) % *equals;
}

static void explain(struct verbs_path *path, const struct candidate *first, unsigned equals)
{
	struct text text = {path->choice, sizeof(path->choice), 0};
	if (path->path.host->options.device_count)
		text_add(&text, "the device option names it");
	else if (path->candidate_count == 1)
		text_add(&text, "the only one that is up and has an address");
	else if (equals == 1)
		text_add(&text, "the nearest to NUMA node %u", path->numa_node);
	else
		text_add(&text, "one of %u equally near to NUMA node %u, which contexts take in turn", equals,
			 path->numa_node);
	const char *separator = "; for other routes ";
	for (const struct candidate *other = path->candidates; other < path->candidates + path->candidate_count;
	     other++) {
		if (other != first) {
			text_add(&text, "%s%s", separator, other->name);
			separator = ", ";
		}
	}
}

/* The device behind an address, if its port is up. librdmacm keeps it valid. */
static struct ibv_device *probe_address(struct verbs_path *path, const struct address *address)
{
	struct rdma_cm_id *probe;
	struct ibv_port_attr port;
	union socket_address where;
	address_to_socket(address, 0, &where);
	if (rdma_create_id(path->events, &probe, nullptr, RDMA_PS_TCP))
		return nullptr;
	bool is_up = !rdma_bind_addr(probe, &where.any) && probe->verbs &&
		     !ibv_query_port(probe->verbs, probe->port_num, &port) && port.state == IBV_PORT_ACTIVE;
	struct ibv_device *device = is_up ? probe->verbs->device : nullptr;
	rdma_destroy_id(probe);
	return device;
}

/* The first call, as the path opens, also opens the best device as the home. */
int verbs_readdress(struct path *generic, struct local_addresses *addresses)
{
	struct verbs_path *path = verbs_path_of(generic);
	struct finding {
		struct ibv_device *device;
		struct candidate *candidate;
	} *findings = calloc(addresses->count + 1, sizeof(*findings)), *best = nullptr;
	if (!findings)
		return fault(ENOMEM, "out of memory");
	for (size_t i = 0; i < addresses->count; i++)
		if (addresses->list[i].allowed &&
		    (findings[i].device = probe_address(path, &addresses->list[i].subnet.address)))
			findings[i].candidate = find_candidate(path, findings[i].device);
	for (size_t i = 0; i < addresses->count; i++) {
		unsigned equals,
			rank = findings[i].candidate ? rank_of(path, findings[i].candidate, &equals) : DEVICES_MAX;
		if (findings[i].candidate)
			addresses->list[i].rdma = (uint8_t)(DEVICES_MAX - rank);
		if (!rank && !path->home && !best)
			explain(path, (best = &findings[i])->candidate, equals);
	}
	int status = best ? device_get(path, best->device, &path->home) : 0;
	free(findings);
	return status;
}
