/* SPDX-License-Identifier: BSD-3-Clause */
#include "path/network.h"

#include "base/descriptor.h"

#include <linux/rtnetlink.h>
#include <stdlib.h>

/* With any port allowed, the one that a first address got may be taken on a second. */
static constexpr unsigned ANY_PORT_TRIES = 16;

static unsigned port_of(const struct host *host, enum path_id id)
{
	return host->paths[id] ? host->paths[id]->port : 0;
}

static int publish(struct host *host)
{
	struct contact_version *older = load_relaxed(&host->network.newest);
	unsigned advertised_port = host->paths[PATH_TCP] ? host->options.advertised_port : 0;
	struct contact contact = {
		.identity = host->identity,
		.tcp_port = (uint16_t)(advertised_port ?: port_of(host, PATH_TCP)),
		.verbs_port = (uint16_t)port_of(host, PATH_VERBS),
		.wants_departures = host->options.departures,
	};
	for (enum path_id id = 0; id < PATH_COUNT; id++)
		contact.paths |= !!host->paths[id] << id;
	if (contact.paths != 1U << PATH_SHM) {
		contact.addresses = addresses_pick(&host->network.addresses, &host->options);
		if (!contact.addresses.count && older) /* They may come back. */
			return 0;
		if (!contact.addresses.count)
			address_set_add(&contact.addresses, &(struct address){{[10] = 0xff, 0xff, 127, 0, 0, 1}});
	}
	/* The first change wraps, so that tests cross that. */
	contact.addresses.generation = older ? older->contact.addresses.generation : UINT16_MAX;
	if (older && !memcmp(&contact.addresses, &older->contact.addresses, sizeof(contact.addresses)))
		return 0;
	contact.addresses.generation += !!older;
	struct contact_version *version = malloc(sizeof(*version));
	if (!version)
		return fault(ENOMEM, "out of memory");
	*version = (struct contact_version){contact, older};
	store_release(&host->network.newest, version); /* Pairs with the load in network_contact. */
	return 0;
}

static int rescan(struct host *host)
{
	struct network *network = &host->network;
	struct local_addresses fresh, stale = network->addresses;
	int status = addresses_list(&host->options, &fresh);
	if (status)
		return status;
	/* An RDMA device learns of a new address a moment after netlink has told of it. */
	FOR_EACH_LOCAL(local, &fresh)
		FOR_EACH_LOCAL(known, &stale)
			if (known->rdma && local->allowed && !strcmp(known->interface, local->interface))
				local->rdma = known->rdma;
	for (enum path_id id = 0; id < PATH_COUNT && !status; id++)
		if (host->paths[id] && host->paths[id]->ops->readdress)
			status = host->paths[id]->ops->readdress(host->paths[id], &fresh);
	pthread_mutex_lock(&network->lock);
	network->addresses = fresh;
	pthread_mutex_unlock(&network->lock);
	free(stale.list);
	return status ?: publish(host);
}

/* A rescan is repeated until one has succeeded with no change before it. */
static void catch_up(struct host *host, bool repeat)
{
	struct network *network = &host->network;
	defer_cancellation();
	bool changed = false;
	pthread_mutex_lock(&network->rescan_lock);
	while (network->netlink_fd >= 0 && (recv(network->netlink_fd, &(char){}, 1, 0) >= 0 || errno == ENOBUFS))
		changed = true;
	if (changed || (repeat && network->rescan_due))
		network->rescan_due = above_stdio(rescan(host)) || changed;
	pthread_mutex_unlock(&network->rescan_lock);
}

/* An occasional export can afford to look for a change that the service thread has yet to see. */
void network_count_export(struct host *host)
{
	atomic_fetch_add_explicit(&host->network.exports, 1, memory_order_relaxed);
	if (!load_relaxed(&host->network.exporting_steadily))
		catch_up(host, true);
}

static bool network_step(void *host, bool)
{
	catch_up(host, false);
	return false;
}

static void network_maintain(void *object, uint64_t)
{
	struct host *host = object;
	store_relaxed(&host->network.exporting_steadily, atomic_exchange(&host->network.exports, 0) >= STEADY_EXPORTS);
	if (load_relaxed(&host->network.rescan_due))
		catch_up(host, true);
}

int network_open(struct host *host)
{
	struct network *network = &host->network;
	const struct options *options = &host->options;
	pthread_mutex_init(&network->lock, nullptr);
	pthread_mutex_init(&network->rescan_lock, nullptr);
	if (options->paths != 1U << PATH_SHM) {
		struct sockaddr_nl groups = {AF_NETLINK,
					     .nl_groups = RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR};
		network->netlink_fd =
			descriptor_own(socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_ROUTE));
		if (network->netlink_fd < 0)
			return system_fault("watch the network interfaces");
		if (bind(network->netlink_fd, (struct sockaddr *)&groups, sizeof(groups)))
			host_log(host, LOG_INFO, "this sandbox hides changes of address: %m");
	}
	int status = addresses_list(options, &network->addresses);
	if (status || !options->interface_count)
		return status;
	FOR_EACH_LOCAL(local, &network->addresses)
		if (local->allowed)
			return 0;
	char first[INET6_ADDRSTRLEN];
	return fault(EINVAL, "option interface: no interface that is up has an IP address that matches \"%s\"%s",
		     *options->interfaces->name ? options->interfaces->name
						: address_format(&options->interfaces->subnet.address, first),
		     options->interface_count > 1 ? " or the rest of the list" : "");
}

int network_start(struct host *host)
{
	static const struct source_handlers handlers = {.step = network_step, .maintain = network_maintain};
	struct network *network = &host->network;
	int status = publish(host);
	if (status || network->netlink_fd < 0)
		return status;
	network->source = loop_add(&host->loop, &handlers, host);
	return network->source ? loop_watch(&host->loop, network->netlink_fd, EPOLLIN | EPOLLET, network->source)
			       : -ENOMEM;
}

void network_close(struct host *host)
{
	struct network *network = &host->network;
	descriptor_close(network->netlink_fd);
	for (struct contact_version *version = load_relaxed(&network->newest), *older; version; version = older) {
		older = version->older;
		free(version);
	}
	free(network->addresses.list);
}

void network_describe(struct host *host, struct text *text)
{
	const struct address_set *picked = &network_contact(host)->addresses;
	char name[INET6_ADDRSTRLEN];
	struct address address;
	pthread_mutex_lock(&host->network.lock);
	FOR_EACH_LOCAL(local, &host->network.addresses)
		text_add(text, "interface: %s %s%s%s\n", local->interface, address_format(&local->subnet.address, name),
			 local->rdma ? ", RDMA" : "",
			 address_set_find(picked, &local->subnet.address) >= 0 ? ", in handles" : "");
	pthread_mutex_unlock(&host->network.lock);
	for (unsigned i = 0; address_set_get(&host->options.advertised, i, &address); i++)
		text_add(text, "advertised: %s\n", address_format(&address, name));
}

int network_choose_port(struct path *path, int (*listen)(struct path *path))
{
	struct range ports = path->host->options.ports;
	int status = -EADDRINUSE;
	for (unsigned i = 0; status == -EADDRINUSE && i <= (ports.first ? ports.last - ports.first : ANY_PORT_TRIES);
	     i++) {
		path->port = ports.first ? ports.first + i : 0;
		status = listen(path);
	}
	if (status && ports.first < ports.last)
		cause_set("%s ports %u-%u: %s", path_names[path->ops->id], ports.first, ports.last, last_cause());
	else if (status && ports.first)
		cause_set("%s port %u: %s", path_names[path->ops->id], ports.first, last_cause());
	return status;
}

static unsigned nearness(const struct local_address *local, const struct address *there, bool rdma)
{
	const struct address *here = &local->subnet.address;
	if ((rdma && !local->rdma) || address_is_v4(here) != address_is_v4(there))
		return 0;
	unsigned score = 1 + address_equals(here, there) + subnet_has(&local->subnet, there);
	if (rdma)
		score = (2 * score + !local->doubtful) << 8 | local->rdma;
	return score << 8 | address_common_bits(here, there);
}

/* The nearest of those that are worse than `*limit`, which it then becomes. */
static bool find_nearest(struct host *host, const struct address *there, bool rdma, uint64_t *limit,
			 struct local_address *nearest)
{
	uint64_t best = 0;
	pthread_mutex_lock(&host->network.lock);
	FOR_EACH_LOCAL(local, &host->network.addresses) {
		uint32_t place = (uint32_t)(local - host->network.addresses.list), score = nearness(local, there, rdma);
		uint64_t rank = (uint64_t)score << 32 | ~place;
		if (score && rank > best && rank < *limit) {
			*nearest = *local;
			best = rank;
		}
	}
	pthread_mutex_unlock(&host->network.lock);
	return (*limit = best);
}

bool network_nearest(struct host *host, const struct address *there, bool rdma, struct local_address *nearest)
{
	return find_nearest(host, there, rdma, &(uint64_t){UINT64_MAX}, nearest);
}

bool network_rdma_source(struct host *host, const struct address *there, struct address *source)
{
	struct local_address local;
	for (uint64_t limit = UINT64_MAX; find_nearest(host, there, true, &limit, &local);) {
		*source = local.subnet.address;
		if (subnet_has(&local.subnet, there) || has_route(&local, there))
			return true;
	}
	return false;
}
