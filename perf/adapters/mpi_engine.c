/* SPDX-License-Identifier: BSD-3-Clause */
/* Sends and receives, as runtimes use them: persistent receives for messages, and a request for each buffer. */
#include "adapters/engine.h"

enum { MESSAGE_TAG, BUFFER_TAG };

static struct runtime runtime;
static int peer;
/* Both arrays are rings of a window's length. Only the oldest request of each is tested. */
static struct listener {
	MPI_Request request;
	alignas(struct message) unsigned char bytes[MESSAGE_MAX];
} listeners[ENGINE_WINDOW_MAX];
static MPI_Request transfers[ENGINE_WINDOW_MAX];
static uint64_t heard, started, finished;

void engine_open(const struct runtime *user)
{
	runtime = *user;
	peer = pair_side == ORIGIN ? OWNER : ORIGIN;
	heard = started = finished = 0;
	for (struct listener *each = listeners; each < listeners + runtime.window; each++) {
		MPI_Recv_init(each->bytes, MESSAGE_MAX, MPI_BYTE, peer, MESSAGE_TAG, MPI_COMM_WORLD, &each->request);
		MPI_Start(&each->request);
	}
}

void engine_close()
{
	for (struct listener *each = listeners; each < listeners + runtime.window; each++) {
		MPI_Cancel(&each->request);
		MPI_Wait(&each->request, MPI_STATUS_IGNORE);
		MPI_Request_free(&each->request);
	}
}

void engine_send(const struct message *message, size_t length)
{
	MPI_Send(message, (int)length, MPI_BYTE, peer, MESSAGE_TAG, MPI_COMM_WORLD);
}

void engine_deliver(uint64_t, unsigned char *source)
{
	MPI_Isend(source, (int)runtime.size, MPI_BYTE, peer, BUFFER_TAG, MPI_COMM_WORLD,
		  &transfers[started++ % runtime.window]);
}

void engine_expect(uint64_t number)
{
	MPI_Irecv(buffers.sink + runtime.sink_offset(number), (int)runtime.size, MPI_BYTE, peer, BUFFER_TAG,
		  MPI_COMM_WORLD, &transfers[started++ % runtime.window]);
}

void engine_offer(uint64_t number, unsigned char *source)
{
	engine_send(&(struct message){MESSAGE_OFFERED, number}, sizeof(struct message));
	engine_deliver(number, source);
}

static bool is_over(MPI_Request *request, MPI_Status *status)
{
	int over;

	MPI_Test(request, &over, status);
	return over;
}

bool engine_poll()
{
	const uint64_t before = heard + finished;
	struct listener *next;
	MPI_Status status;
	int length;

	while (finished < started && is_over(&transfers[finished % runtime.window], MPI_STATUS_IGNORE))
		runtime.finish(finished++);
	for (; next = &listeners[heard % runtime.window], is_over(&next->request, &status); heard++) {
		const struct message *message = (const struct message *)next->bytes;

		MPI_Get_count(&status, MPI_BYTE, &length);
		if (message->kind == MESSAGE_OFFERED)
			engine_expect(message->number);
		else
			runtime.hear(message, (size_t)length);
		MPI_Start(&next->request);
	}
	return heard + finished != before;
}
