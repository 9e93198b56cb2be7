/* SPDX-License-Identifier: BSD-3-Clause */
#include "memory/chunk.h"

#include "path/path.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

constexpr size_t ROW_BYTES = DIRECTORY_WIDTH * sizeof(struct chunk_entry);

static bool can_map(size_t size, int protection, int flags)
{
	void *address = mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
	return address != MAP_FAILED && !munmap(address, size);
}

/*
 * The kernel grants a memfd any size, and kills a process later, so ask it for private memory instead. Two of its
 * limits are on the sum: ulimit -d, which counts nothing of a memfd, and strict overcommit, which counts the touched
 * pages.
 */
static bool malloc_would_grant(const struct chunks *chunks, size_t size)
{
	struct rlimit data;
	struct stat file;
	size_t sum = chunks->bytes + size;
	if (!getrlimit(RLIMIT_DATA, &data) && data.rlim_cur == RLIM_INFINITY && !fstat(chunks->store->fd, &file))
		sum -= MIN(chunks->bytes, (size_t)file.st_blocks * S_BLKSIZE);
	/* The last is for ulimit -v, which would count the chunks twice. */
	return can_map(size, PROT_WRITE, 0) && (can_map(sum, PROT_WRITE, MAP_NORESERVE) || !can_map(sum, PROT_NONE, 0));
}

/* Points a segment's entries at a chunk, or at none. False: there was no memory for them. */
static bool enter(struct chunks *chunks, const struct segment *segment, struct chunk *chunk)
{
	uintptr_t start = (uintptr_t)segment->address;
	for (uintptr_t at = start | (CHUNK_MIN - 1); at < start + segment->size; at += CHUNK_MIN) {
		if (chunk && !directory_entry(chunks, at)) /* Pairs with the load in directory_entry. */
			store_release(directory_row(chunks, at), map_sparse(ROW_BYTES));
		struct chunk_entry *entry = directory_entry(chunks, at);
		if (!entry)
			return false;
		store_relaxed(&entry->start, chunk ? start : 0);
		store_relaxed(&entry->chunk, chunk);
	}
	return true;
}

int chunk_open(struct chunks *chunks, size_t size, struct chunk **opened)
{
	if (!malloc_would_grant(chunks, size))
		return fault(ENOMEM, "the system refuses %zu more bytes of memory; check free, ulimit -v and ulimit -d",
			     size);
	struct chunk *chunk = *opened = calloc(1, sizeof(*chunk));
	int status = chunk ? store_grow(chunks->store, size, &chunk->segment) : fault(ENOMEM, "out of memory");
	if (status) {
		free(chunk);
		return status;
	}
	madvise(chunk->segment.address, size, MADV_DODUMP);
	chunks->bytes += chunk->segment.size;
	LIST_INSERT_HEAD(&chunks->all, chunk, in_chunks);
	if (enter(chunks, &chunk->segment, chunk))
		return 0;
	chunk_close(chunks, chunk, false);
	return fault(ENOMEM, "out of memory");
}

struct pin *chunk_pin(struct chunks *chunks, struct chunk *chunk, struct path *pinning)
{
	chunks->pinning = pinning;
	if (!chunk->pin)
		chunk->pin =
			pinning->ops->pin_open(pinning, chunk->segment.address, chunk->segment.size, nullptr, false);
	return chunk->pin;
}

void chunk_unpin(struct chunks *chunks, struct chunk *chunk)
{
	if (chunk->pin)
		chunks->pinning->ops->pin_close(chunks->pinning, chunk->pin);
	chunk->pin = nullptr;
}

void chunk_close(struct chunks *chunks, struct chunk *chunk, bool keep)
{
	chunk_unpin(chunks, chunk);
	enter(chunks, &chunk->segment, nullptr);
	LIST_REMOVE(chunk, in_chunks);
	chunks->bytes -= chunk->segment.size;
	if (keep)
		munmap(chunk->segment.address, chunk->segment.size);
	else
		store_unmap(chunks->store, &chunk->segment);
	free(chunk);
}

void chunk_discard(struct chunks *chunks, struct chunk *chunk, size_t start, size_t end)
{
	chunk_unpin(chunks, chunk);
	store_discard(chunks->store->fd, chunk->segment.offset + start, end - start);
}

void chunks_close(struct chunks *chunks)
{
	for (size_t i = 0; i < DIRECTORY_WIDTH; i++)
		if (chunks->directory[i])
			munmap(chunks->directory[i], ROW_BYTES);
}
