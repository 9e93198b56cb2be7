/* SPDX-License-Identifier: BSD-3-Clause */
#include "base/interfaces.h"

#include "base/descriptor.h"

#include <ifaddrs.h>
#include <linux/if.h>
#include <linux/rtnetlink.h>
#include <stdio.h>
#include <stdlib.h>

/* A link-local IPv6 address means nothing without a scope, which differs from host to host. */
static bool is_usable(const struct ifaddrs *entry)
{
	if (!entry->ifa_addr || !entry->ifa_netmask || !(entry->ifa_flags & IFF_UP))
		return false;
	return entry->ifa_addr->sa_family == AF_INET ||
	       (entry->ifa_addr->sa_family == AF_INET6 &&
		!IN6_IS_ADDR_LINKLOCAL(&((const struct sockaddr_in6 *)entry->ifa_addr)->sin6_addr));
}

static struct local_address describe(const struct ifaddrs *entry, const struct options *options)
{
	static constexpr struct subnet link_local = {{{[10] = 0xff, 0xff, 169, 254}}, ADDRESS_BITS - 16};
	struct address address = address_from_socket(entry->ifa_addr), mask = address_from_socket(entry->ifa_netmask);
	struct local_address local = {
		.subnet = {address, address_is_v4(&address) ? 80 : 0}, /* The zeros that start a mapped mask. */
		.allowed = !options->interface_count && !(entry->ifa_flags & IFF_LOOPBACK),
		.doubtful = !(entry->ifa_flags & IFF_LOWER_UP) || subnet_has(&link_local, &address),
	};
	for (size_t i = 0; i < sizeof(mask); i++)
		local.subnet.bits += (unsigned)__builtin_popcount(mask.bytes[i]);
	/* An alias, such as eth0:1, belongs to its interface. */
	snprintf(local.interface, sizeof(local.interface), "%.*s", (int)strcspn(entry->ifa_name, ":"), entry->ifa_name);
	for (unsigned i = 0; i < options->interface_count; i++) {
		const struct interface_choice *choice = &options->interfaces[i];
		local.allowed |=
			*choice->name ? !strcmp(choice->name, local.interface) || !strcmp(choice->name, entry->ifa_name)
				      : subnet_has(&choice->subnet, &address);
	}
	return local;
}

static void mark_default_routes(struct local_addresses *addresses)
{
	FILE *routes = fopen("/proc/thread-self/net/route", "re");
	char line[256], interface[IF_NAMESIZE], destination[9];
	if (!routes)
		return;
	while (fgets(line, sizeof(line), routes))
		if (sscanf(line, "%15s %8s", interface, destination) == 2 && !strcmp(destination, "00000000"))
			FOR_EACH_LOCAL(local, addresses)
				local->routed |= !strcmp(local->interface, interface);
	fclose(routes);
}

int addresses_list(const struct options *options, struct local_addresses *addresses)
{
	struct ifaddrs *entries;
	if (getifaddrs(&entries))
		return system_fault("list the network interfaces");
	size_t most = 1, allowed = 0;
	for (const struct ifaddrs *entry = entries; entry; entry = entry->ifa_next)
		most += is_usable(entry);
	struct local_address *list = calloc(most, sizeof(*list));
	*addresses = (struct local_addresses){.list = list};
	for (const struct ifaddrs *entry = entries; entry && list; entry = entry->ifa_next) {
		if (!is_usable(entry))
			continue;
		struct local_address local = describe(entry, options);
		struct local_address *place =
			addresses_find(addresses, &local.subnet.address) ?: &list[addresses->count++];
		if (!place->allowed || (local.allowed && place->doubtful))
			*place = local;
		allowed += local.allowed;
	}
	freeifaddrs(entries);
	if (!list)
		return fault(ENOMEM, "out of memory");
	if (!options->interface_count && allowed > 1)
		mark_default_routes(addresses);
	return 0;
}

struct local_address *addresses_find(const struct local_addresses *addresses, const struct address *address)
{
	FOR_EACH_LOCAL(local, addresses)
		if (address_equals(&local->subnet.address, address))
			return local;
	return nullptr;
}

struct route_query {
	struct nlmsghdr header;
	struct rtmsg route;
	char attributes[256];
};

static void add_attribute(struct route_query *query, unsigned short type, const void *bytes, size_t length)
{
	struct rtattr attribute = {(unsigned short)RTA_LENGTH(length), type};
	char *end = query->attributes + query->header.nlmsg_len - offsetof(struct route_query, attributes);
	memcpy(mempcpy(end, &attribute, sizeof(attribute)), bytes, length);
	query->header.nlmsg_len += attribute.rta_len;
}

/* Without RTM_F_FIB_MATCH, IPv4 takes any address to be on the link of an interface that is named. */
bool has_route(const struct local_address *from, const struct address *to)
{
	size_t size = address_is_v4(to) ? sizeof(struct in_addr) : sizeof(*to), start = sizeof(*to) - size;
	struct route_query message = {
		.header = {.nlmsg_len = NLMSG_LENGTH(sizeof(struct rtmsg)),
			   .nlmsg_type = RTM_GETROUTE,
			   .nlmsg_flags = NLM_F_REQUEST},
		.route = {start ? AF_INET : AF_INET6, (uint8_t)(8 * size), (uint8_t)(8 * size),
			  .rtm_flags = RTM_F_FIB_MATCH},
	};
	add_attribute(&message, RTA_DST, to->bytes + start, size);
	add_attribute(&message, RTA_SRC, from->subnet.address.bytes + start, size);
	add_attribute(&message, RTA_OIF, &(unsigned){if_nametoindex(from->interface)}, sizeof(unsigned));
	int fd = descriptor_own(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE));
	bool answered = fd >= 0 && send(fd, &message, message.header.nlmsg_len, 0) > 0 &&
			recv(fd, &message, sizeof(message), MSG_DONTWAIT) > 0;
	descriptor_close(fd);
	return !answered || message.header.nlmsg_type != NLMSG_ERROR;
}

/* Bridges for containers and guests have the same address on every host. */
static bool is_host_only(const char *interface)
{
	static const char *const prefixes[] = {"docker", "br-", "virbr", "cni", "podman", "lxcbr", "lxdbr"};
	for (size_t i = 0; i < array_length(prefixes); i++)
		if (!strncmp(interface, prefixes[i], strlen(prefixes[i])))
			return true;
	return !strcmp(interface, "lo");
}

/* Higher is better, and 0 is no use. What is not yet among the picked adds a way in, and IPv4 takes less room. */
static int rank(const struct local_address *local, const struct local_address **picked, size_t count)
{
	bool new_subnet = true, new_interface = true, new_device = local->rdma;
	for (size_t i = 0; i < count; i++) {
		if (picked[i] == local)
			return 0;
		bool same_interface = !strcmp(picked[i]->interface, local->interface);
		new_subnet &= !same_interface || !subnet_has(&picked[i]->subnet, &local->subnet.address);
		new_interface &= !same_interface;
		new_device &= picked[i]->rdma != local->rdma;
	}
	bool criteria[] = {new_device,	  !is_host_only(local->interface),
			   new_subnet,	  address_is_v4(&local->subnet.address),
			   new_interface, !local->doubtful,
			   local->rdma,	  local->routed};
	int score = 1;
	for (size_t i = 0; i < array_length(criteria); i++)
		score = 2 * score + criteria[i];
	return score << 8 | local->rdma;
}

struct address_set addresses_pick(const struct local_addresses *addresses, const struct options *options)
{
	struct address_set set = options->advertised;
	const struct local_address *picked[ADDRESS_SET_MAX];
	bool has_reliable = false;
	FOR_EACH_LOCAL(local, addresses)
		has_reliable |= !options->interface_count && local->allowed && !local->doubtful &&
				!is_host_only(local->interface);
	for (size_t count = 0; count < array_length(picked); count++) {
		int best = 0;
		FOR_EACH_LOCAL(local, addresses) {
			/* RDMA does not pass through address translation, so it keeps its own. */
			bool wanted = local->allowed && !(has_reliable && local->doubtful) &&
				      (local->rdma || !options->advertised.count);
			struct address_set trial = set;
			bool fits = wanted && address_set_add(&trial, &local->subnet.address) >= 0;
			int score = fits ? rank(local, picked, count) : 0;
			if (score > best) {
				best = score;
				picked[count] = local;
			}
		}
		if (!best)
			break;
		int index = address_set_add(&set, &picked[count]->subnet.address);
		set.rdma |= !!picked[count]->rdma << index;
	}
	return set;
}
