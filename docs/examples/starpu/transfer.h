/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * Detached send and receive of StarPU data handles, over p2prma. This file and transfer.c need nothing else from here,
 * and no MPI. All ranks must have the same byte order. Like StarPU, the layer exits if it runs out of memory.
 */
#ifndef TRANSFER_H
#define TRANSFER_H

#include <p2prma.h>
#include <starpu.h>

/* Gives every rank's handle to every rank, in the order of the ranks. */
typedef void transfer_allgather(const p2prma_handle *mine, p2prma_handle *all);

/*
 * Runs on one of StarPU's threads or the layer's, and must not block. The data goes back to StarPU after it, whatever
 * the status: 0, or
 *
 *	-ECONNRESET	the peer or its link was lost
 *	-EPIPE		the peer closed, or gave up on this rank
 *	-ECANCELED	transfer_abandon()
 *	-EMSGSIZE	the two handles differ in their dimensions
 *
 * or another error of p2prma's. A failure ends all transfers with that peer, at both ranks, and later ones too.
 */
typedef void transfer_callback(void *argument, int status);

/*
 * Every rank calls it in place of starpu_init(). Returns 0, or a negative errno value after printing p2prma's reason.
 * If conf->reserve_ncpus keeps a CPU free, the layer has a thread. Otherwise the workers drive it between tasks.
 */
[[nodiscard]] int transfer_open(int ranks, transfer_allgather *allgather, struct starpu_conf *conf);

/*
 * Each takes its place among the tasks that use the data, and returns at once: 0, or -EINVAL if there is no such rank.
 * Transfers with one tag between two ranks match in the order in which StarPU frees their data for them. Any thread may
 * call these. The callback may be null.
 */
[[nodiscard]] int transfer_send(starpu_data_handle_t data, int rank, uint64_t tag, transfer_callback *callback,
				void *argument);
[[nodiscard]] int transfer_receive(starpu_data_handle_t data, int rank, uint64_t tag, transfer_callback *callback,
				   void *argument);

/* Gives up on a rank that is alive but does not answer. Returns 0, or -EINVAL if there is no such rank. */
int transfer_abandon(int rank);

/* Waits for this rank's transfers. Returns the first failure so far, or 0. */
int transfer_wait_all(void);

/*
 * In place of starpu_shutdown(), once all that came from starpu_malloc() is freed. It waits until the peers have what
 * was sent, but not for them to close. Returns the first failure of a transfer, or 0.
 */
int transfer_close(void);

/* The path to another rank: "shm", "verbs" or "tcp". Otherwise null. */
const char *transfer_path(int rank);

#endif
