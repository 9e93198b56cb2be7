/* SPDX-License-Identifier: BSD-3-Clause */
#include "origin/dial.h"

#include "base/descriptor.h"
#include "path/network.h"

#include <stdlib.h>

/* For a host to answer, while other addresses are waiting their turn. */
static constexpr uint64_t FIRST_PATIENCE = SECOND;
/* An owner hangs up on a wrong secret, but also on a caller that was stopped or crowded out before its hello. */
static constexpr unsigned REDIALS = 3;

static constexpr uint64_t RETRY_PAUSE_MAX = 256 * SECOND;

static uint64_t ways_of(enum path_id path)
{
	return (((uint64_t)1 << ADDRESS_SET_MAX) - 1) << path * ADDRESS_SET_MAX;
}

static struct contact newest_contact(const struct peer *peer)
{
	pthread_mutex_lock(&peer->origin->lock);
	struct contact contact = peer->contact;
	pthread_mutex_unlock(&peer->origin->lock);
	return contact;
}

void dial_start(struct dial *dial, const struct peer *peer, uint32_t queue, uint32_t generation)
{
	struct host *host = peer->origin->host;
	*dial = (struct dial){
		.contact = newest_contact(peer),
		.hello = {.origin = identity_number(&host->identity),
			  .queue = queue,
			  .generation = generation & INT32_MAX},
		.attempts = dial->attempts,
		.patience = FIRST_PATIENCE,
		.deadline = deadline_after(host->options.timeout * SECOND),
	};
	hello_prove(&dial->hello, &dial->contact.identity);
	struct address address;
	struct local_address local;
	for (enum path_id path = 0; path < PATH_COUNT; path++) {
		if (!host->paths[path] || !(dial->contact.paths >> path & 1))
			continue;
		dial->untried |= ways_of(path);
		for (unsigned i = 0; path != PATH_SHM && address_set_get(&dial->contact.addresses, i, &address); i++) {
			if (!network_nearest(host, &address, path == PATH_VERBS, &local) ||
			    !subnet_has(&local.subnet, &address))
				continue;
			bool is_own = address_equals(&local.subnet.address, &address); /* Every host may have that. */
			dial->nearness[path * ADDRESS_SET_MAX + i] =
				(uint8_t)(!is_own << 7 | (path == PATH_VERBS ? local.rdma : 0));
		}
	}
}

/* The nearest of the best path's. */
static unsigned next_way(const struct dial *dial)
{
	unsigned best = (unsigned)__builtin_ctzg(dial->untried);
	for (unsigned way = best + 1; way % ADDRESS_SET_MAX; way++)
		if (dial->untried >> way & 1 && dial->nearness[way] > dial->nearness[best])
			best = way;
	return best;
}

static void hang_up(struct dial *dial)
{
	if (dial->channel)
		dial->channel->ops->disconnect(dial->channel);
	dial->channel = nullptr;
}

static void redial(struct dial *dial)
{
	dial->untried |= (uint64_t)1 << dial->way;
	hang_up(dial);
}

/* Ends the attempt, for the reason in last_cause(). */
static void give_up_way(struct dial *dial, const struct peer *peer, int status)
{
	enum path_id path = dial->way / ADDRESS_SET_MAX;
	struct address address;
	char name[INET6_ADDRSTRLEN] = "";
	if (path != PATH_SHM && address_set_get(&dial->contact.addresses, dial->way % ADDRESS_SET_MAX, &address))
		address_format(&address, name);
	cause_set("%s%s%s: %s", path_names[path], *name ? " to " : "", name, last_cause());
	host_log(peer->origin->host, LOG_INFO, PEER_NAME ": passed over %s", peer_name(peer), last_cause());
	struct text reasons = {dial->reasons, sizeof(dial->reasons), strlen(dial->reasons)};
	if (status != -ETIMEDOUT || dial->patience == FIRST_PATIENCE)
		text_add(&reasons, "%s%s", reasons.length ? "; " : "", last_cause());
	if (path != PATH_SHM || status != -ECONNREFUSED) /* An owner on another host is no failure of shm. */
		dial->failed_paths |= 1U << path;
	if (status == -ETIMEDOUT)
		dial->slow |= (uint64_t)1 << dial->way;
	dial->hang_ups = 0;
	hang_up(dial);
}

static void report_choice(const struct dial *dial, const struct peer *peer)
{
	struct host *host = peer->origin->host;
	enum path_id path = dial->channel->ops->id, better = dial->failed_paths >> PATH_SHM & 1 ? PATH_SHM : PATH_VERBS;
	bool failed = dial->failed_paths >> better & 1, here = host->paths[better];
	bool lacking = host->options.paths >> better & 1 && (here || dial->contact.paths >> better & 1);
	if (path <= better || !(failed || lacking)) {
		host_log(host, LOG_INFO, PEER_NAME ": connected by %s", peer_name(peer), path_names[path]);
		return;
	}
	const char *lack = here ? "the owner has no verbs path" : "this context has no verbs path";
	host_log(host, atomic_exchange(&host->warned_of_fall[better], true) ? LOG_INFO : LOG_WARN,
		 PEER_NAME ": fell from %s to %s, which is slower: %s", peer_name(peer), path_names[better],
		 path_names[path], failed ? dial->reasons : lack);
}

static int call(struct dial *dial, struct host *host, struct source *source, struct counters *counters)
{
	struct path *path = host->paths[dial->way / ADDRESS_SET_MAX];
	int status =
		path->ops->connect(path, &dial->contact, dial->way % ADDRESS_SET_MAX, source, counters, &dial->channel);
	if (!status)
		dial->channel->hello = dial->hello;
	return status;
}

static int attempt(struct dial *dial, struct host *host, struct source *source, struct counters *counters)
{
	if (!dial->channel) {
		dial->way = next_way(dial);
		dial->untried &= ~((uint64_t)1 << dial->way);
		dial->attempt_deadline = deadline_after(dial->patience);
		dial->attempts++;
		int status = call(dial, host, source, counters);
		if (status)
			return status;
	}
	return dial->channel->ops->establish(dial->channel);
}

/* Every way gets one try, however short the timeout. An owner whose host has answered may only be stopped. */
static bool keeps_waiting(struct dial *dial, bool timed_out)
{
	bool overdue = deadline_passed(&dial->attempt_deadline, false);
	if (timed_out)
		return !overdue && dial->patience == FIRST_PATIENCE;
	return !overdue || dial->channel->reached || !(dial->untried || dial->slow);
}

/* Each of its ways gets one try. */
static void keep_to_verbs(struct dial *dial)
{
	dial->verbs_only = true;
	dial->untried &= ways_of(PATH_VERBS);
	dial->deadline = deadline_after(0);
}

int dial_step(struct dial *dial, struct peer *peer, struct source *source, struct counters *counters)
{
	struct contact newest = newest_contact(peer);
	if (address_set_is_newer(&newest.addresses, &dial->contact.addresses)) {
		bool verbs_only = dial->verbs_only;
		hang_up(dial);
		dial_start(dial, peer, dial->hello.queue, dial->hello.generation);
		if (verbs_only)
			keep_to_verbs(dial);
	}
	for (bool timed_out = deadline_passed(&dial->deadline, dial->channel && dial->channel->reached);;) {
		if (!dial->channel && !dial->untried) {
			if (!dial->slow || timed_out)
				return fault(EHOSTUNREACH, "not found; it has ended, or can't be reached (%s)",
					     *dial->reasons ? dial->reasons
							    : "the two contexts have no path in common");
			dial->untried = dial->slow;
			dial->slow = 0;
			dial->patience *= 2;
		}
		int status = above_stdio(attempt(dial, peer->origin->host, source, counters));
		if (!status) {
			report_choice(dial, peer);
			return 0;
		}
		if (status == -EAGAIN && dial->channel) {
			if (keeps_waiting(dial, timed_out))
				return -EAGAIN;
			give_up_way(dial, peer, fault(ETIMEDOUT, "no answer in time"));
		} else if (status == -ECONNRESET && dial->channel && dial->channel->reached &&
			   dial->hang_ups < REDIALS) {
			dial->hang_ups++;
			redial(dial);
		} else if (status != -ENOENT) {
			give_up_way(dial, peer, status);
			if (is_shortage(status)) /* A slower path would outlast it. */
				return status;
		}
	}
}

void dial_end_retry(struct dial *dial)
{
	if (dial->retry)
		hang_up(dial->retry);
	free(dial->retry);
	dial->retry = nullptr;
	dial->retry_connected = false;
}

/* The pause doubles, so the return takes at most about as long as the fault did. */
bool dial_retry(struct dial *dial, struct peer *peer, struct source *source, struct counters *counters)
{
	if (!(dial->failed_paths >> PATH_VERBS & 1) || dial->way / ADDRESS_SET_MAX == PATH_VERBS ||
	    dial->retry_connected)
		return dial->retry_connected;
	if (!dial->retry && clock_now() >= dial->retry_at && (dial->retry = calloc(1, sizeof(*dial)))) {
		/* With the same generation, the owner keeps the slower connection. */
		dial_start(dial->retry, peer, dial->hello.queue, dial->hello.generation);
		keep_to_verbs(dial->retry);
	}
	int status = dial->retry ? dial_step(dial->retry, peer, source, counters) : -EAGAIN;
	if (status && status != -EAGAIN) {
		dial_end_retry(dial);
		dial->retry_pause = MIN(2 * dial->retry_pause + SECOND / 2, RETRY_PAUSE_MAX);
		dial->retry_at = clock_now() + dial->retry_pause;
	}
	return dial->retry_connected = !status;
}

void dial_farewell(struct dial *dial, struct host *host, struct source *source, struct counters *counters)
{
	dial->hello.generation++;
	dial->hello.farewell = true;
	uint64_t end = clock_now() + FAREWELL_PATIENCE;
	if (!above_stdio(call(dial, host, source, counters)))
		while (above_stdio(dial->channel->ops->establish(dial->channel)) == -EAGAIN &&
		       !dial->channel->reached && clock_now() < end)
			clock_pause(20 * MICROSECOND);
	hang_up(dial);
}
