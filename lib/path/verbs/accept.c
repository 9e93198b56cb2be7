/* SPDX-License-Identifier: BSD-3-Clause */
/* An owner's answer to a new origin, or to one that needs a new queue pair. */
#include "path/network.h"
#include "path/verbs/connection.h"

#include <search.h>
#include <sys/random.h>

static int accept_request(struct verbs_channel *verbs, const struct cm_event *request, struct acceptance acceptance)
{
	acceptance.magic = WELCOME_MAGIC;
	struct rdma_conn_param parameters = connection_parameters(verbs, &acceptance, sizeof(acceptance));
	parameters.responder_resources = MIN(parameters.responder_resources, request->reads_in);
	parameters.initiator_depth = MIN(parameters.initiator_depth, request->reads_out);
	return rdma_accept(request->id, &parameters) ? system_fault("accept a queue pair") : 0;
}

static int prepare_queue_pair(struct verbs_channel *verbs, struct rdma_cm_id *id)
{
	id->context = verbs;
	verbs->connection.id = id;
	return connection_take_device(verbs, id)
		       ?: queue_pair_open(verbs, &verbs->connection.building)
				  ?: queue_pair_ready(verbs, verbs->connection.building);
}

static void turn_away(struct verbs_path *path, struct rdma_cm_id *id, int status)
{
	path_report_refusal(&path->path, status);
	rdma_reject(id, nullptr, 0);
	rdma_destroy_id(id);
}

void accept_resumption(struct verbs_path *path, const struct cm_event *request)
{
	const struct resumption *resumption = &request->resumption;
	struct token **token = tfind(&resumption->token, &path->accepted, compare_tokens);
	struct verbs_channel *verbs = token ? container_of(*token, struct verbs_channel, connection.token) : nullptr;
	if (!verbs || (*token)->secret != resumption->token.secret ||
	    resumption->attempt <= verbs->connection.attempts || !connection_stop_newest(verbs))
		return turn_away(path, request->id, fault(ECONNRESET, "the connection that it would resume has ended"));
	verbs->connection.attempts = resumption->attempt;
	connection_end_attempt(verbs);
	call_resume(verbs, IBV_WC_WR_FLUSH_ERR);
	int status = prepare_queue_pair(verbs, request->id);
	if (!status) {
		struct acceptance acceptance = {
			.seen = atomic_load(&verbs->updates_received),
			.signal_end = cells_last_signal(verbs),
			.suspect = {.key = resumption->suspect_key, .slot = resumption->suspect_slot},
		};
		region_look_up(verbs->device, &acceptance.suspect, nullptr);
		verbs->connection.building->accepted.seen = resumption->seen;
		status = accept_request(verbs, request, acceptance);
	}
	if (status)
		rdma_reject(request->id, nullptr, 0);
	connection_settle(verbs, status);
}

void accept_call(struct verbs_path *path, const struct cm_event *request)
{
	struct host *host = path->path.host;
	struct address called = address_from_socket(rdma_get_local_addr(request->id));
	struct hello hello = request->call.hello;
	struct local_address local;
	if (!hello_matches(&hello, &host->identity) || !network_nearest(host, &called, true, &local) ||
	    !address_equals(&local.subnet.address, &called))
		return turn_away(path, request->id,
				 fault(EACCES, "it lacks this context's secret, or called another address"));
	if (!host->greet(host, &hello))
		return turn_away(path, request->id, fault(ECONNRESET, "it is leaving"));
	struct verbs_channel *verbs = connection_open(path, true);
	if (!verbs)
		return turn_away(path, request->id, fault(ENOMEM, "out of memory"));
	struct connection *connection = &verbs->connection;
	verbs->channel.hello = hello;
	connection_enlist(verbs);
	int status = getrandom(&connection->token, sizeof(connection->token), 0) < 0 ||
				     !tsearch(&connection->token, &path->accepted, compare_tokens)
			     ? system_fault("name a connection")
			     : connection_take_ring(verbs, request->call.ring) ?: prepare_queue_pair(verbs, request->id);
	if (status) {
		turn_away(path, request->id, status);
		connection->id = nullptr;
		return connection_free(verbs);
	}
	/* Accepting comes last, since requests may follow at once. */
	verbs->handle_keys_work = verbs->device == path->home;
	status = host->adopt(host, &verbs->channel)
			 ?: accept_request(verbs, request,
					   (struct acceptance){.ring = connection_own_ring(verbs),
							       .token = connection->token,
							       .cell_count = verbs->cell_count,
							       .handle_keys_work = verbs->handle_keys_work});
	if (status) {
		path_report_refusal(&path->path, status);
		rdma_reject(request->id, nullptr, 0);
		connection_settle(verbs, status);
	} else {
		connection_hand_over(verbs);
	}
}
