/* SPDX-License-Identifier: BSD-3-Clause */
/* The service thread's side of a channel, which goes through rdma_cm. Each file calls only those listed before it. */
#pragma once

#include "path/verbs/verbs.h"

constexpr uint64_t CONNECT_TICK = 100 * MILLISECOND;
constexpr uint64_t ATTEMPT_MIN = SECOND;

/* An event, copied so that it can be acknowledged at once. */
struct cm_event {
	enum rdma_cm_event_type type;
	int status;
	struct rdma_cm_id *id;
	uint8_t reads_in, reads_out;
	union {
		struct call call;
		struct resumption resumption;
		struct acceptance acceptance;
	};
};

/* connection.c: what both ends do. */
[[nodiscard("it may have failed")]] int id_create(struct verbs_path *path, void *context, enum rdma_port_space space,
						  struct rdma_cm_id **id);
void parked_ids_destroy(struct verbs_path *path, bool all);
bool port_is_down(const struct rdma_cm_id *id);
void id_destroy(struct verbs_path *path, struct rdma_cm_id **id);
struct verbs_channel *connection_open(struct verbs_path *path, bool owner);
void connection_set_step(struct verbs_channel *verbs, enum connect_step step);
void connection_end_probe(struct verbs_channel *verbs);
void connection_end_attempt(struct verbs_channel *verbs);
int compare_tokens(const void *left, const void *right);
void connection_enlist(struct verbs_channel *verbs);
void connection_free(struct verbs_channel *verbs);
/* Afterwards the peer can no longer act on what it holds. Returns whether the channel is still open. */
bool connection_stop_newest(struct verbs_channel *verbs);
void connection_hand_over(struct verbs_channel *verbs);
int connection_take_device(struct verbs_channel *verbs, struct rdma_cm_id *id);
int connection_take_ring(struct verbs_channel *verbs, struct ring_offer ring);
struct ring_offer connection_own_ring(const struct verbs_channel *verbs);
struct rdma_conn_param connection_parameters(const struct verbs_channel *verbs, const void *data, uint8_t size);
void connection_settle(struct verbs_channel *verbs, int status);

/* call.c */
void call_take_probe_event(struct verbs_channel *verbs, const struct cm_event *event);
/* -EAGAIN: another attempt may do better. */
int call_take_event(struct verbs_channel *verbs, const struct cm_event *event);
void call_attempt(struct verbs_channel *verbs, uint64_t patience);
void call_resume(struct verbs_channel *verbs, enum ibv_wc_status failure);
void call_check_progress(struct verbs_channel *verbs);

/* accept.c */
void accept_resumption(struct verbs_path *path, const struct cm_event *request);
void accept_call(struct verbs_path *path, const struct cm_event *request);
