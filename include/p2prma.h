/* SPDX-License-Identifier: BSD-3-Clause */
/**
 * @file p2prma.h
 * @brief Point-to-point remote memory access over RDMA verbs, shared memory and TCP.
 *
 * An owner registers a buffer as a region and exports a handle. An origin imports the handle as a remote, and posts
 * operations on it to a queue. The owner never has to call the library for them to finish.
 *
 * Calls return 0 (or a count) or a negative errno value, and p2prma_last_error() then has a sentence on the cause:
 *
 * - EINVAL: bad argument
 * - ERANGE: outside the region
 * - EACCES: the handle lacks the right
 * - EBADMSG: damaged handle
 * - EPROTONOSUPPORT: another format version
 * - ESTALE: the region was released
 * - ETIMEDOUT: the wait ran out
 * - ECANCELED: an earlier operation failed (see p2prma_put_signal())
 * - EHOSTUNREACH: owner not found
 * - ECONNRESET: owner or link lost; the outcome is unknown
 * - EOPNOTSUPP: not with this kind of memory
 * - EIO: a GPU failed to copy, or the NIC to deregister
 *
 * A timeout_ms of -1 waits for ever, and 0 only looks. Waits spin briefly, then sleep. EINTR never surfaces. No call
 * is a cancellation point.
 *
 * Every object may be used from any thread, except that a queue has one user at a time. In a forked child the
 * inherited objects are inert: calls on them give -EINVAL or do nothing. The child may open a context of its own.
 */
#ifndef P2PRMA_H
#define P2PRMA_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/** One participant. A process may open several. */
typedef struct p2prma_context p2prma_context;
/** Memory of mine: a range, rights and a signal counter. */
typedef struct p2prma_region p2prma_region;
/** Somebody's region, imported. */
typedef struct p2prma_remote p2prma_remote;
/** One thread's operations: what a flush covers. */
typedef struct p2prma_queue p2prma_queue;

/** Plain bytes, the same on every architecture. Whoever holds them can reach the region. */
typedef struct {
	unsigned char bytes[128];
} p2prma_handle;

/** Enough for a handle's text form and its NUL. */
#define P2PRMA_HANDLE_TEXT_SIZE 272
/** A source this small may be reused as soon as the call returns. */
#define P2PRMA_COPY_MAX 256
/** The longest notice, in bytes. */
#define P2PRMA_NOTICE_MAX 4096
/** How many notices from one queue an owner's inbox holds. One counts for each 256 bytes of it, or part of them. */
#define P2PRMA_INBOX_DEPTH 1024
/** How many operations with a cookie a queue holds, from submission until their completions are polled. */
#define P2PRMA_QUEUE_DEPTH 4096

/** Region flags. Changing bytes needs WRITE, fetching them READ; signals and notices need neither. */
enum {
	P2PRMA_READ = 1,
	P2PRMA_WRITE = 2,
	P2PRMA_SHARE_PAGES = 4 /**< See p2prma_region_register(). */
};

/* ---- Contexts ---- */

/**
 * @brief Opens a context.
 *
 * P2PRMA_PATHS, P2PRMA_INTERFACE and so on give the defaults for the options. An unknown name or value is an error
 * that names it.
 *
 * @param options NULL, or words like "paths=shm,verbs,tcp interface=ib0".
 * @param context Receives the context.
 * @return 0; -EINVAL for a bad option; -EADDRINUSE if no port that the options allow is free; or -ENODEV if none of the
 * chosen paths is available.
 */
int p2prma_context_open(const char *options, p2prma_context **context);

/**
 * @brief Closes a context's queues, then releases its remotes and regions.
 *
 * An operation whose signal or notice the owner has seen succeeds at its origin, however soon the owner releases or
 * closes.
 *
 * @param context The context, or NULL.
 * @return 0 or the first failure. Either way the context is gone.
 */
int p2prma_context_close(p2prma_context *context);

/**
 * @brief Names a context among all others, as its notices and its handles do.
 * @param context The context.
 * @return A random number that is never 0; or 0 for NULL.
 */
uint64_t p2prma_context_id(const p2prma_context *context);

/**
 * @brief Serves peers, and advances this thread's own operations, on this thread.
 *
 * Never required, but quicker than waking the context's service thread. It does not wait, but in a tight loop with
 * nothing to do it yields the CPU now and then.
 *
 * @param context The context.
 * @return 0.
 */
int p2prma_progress(p2prma_context *context);

/**
 * @brief Describes this thread's last failure.
 *
 * After a p2prma_queue_poll() that gave failed completions, that is the last of them.
 *
 * @return A sentence with the cause and, where there is one, the remedy. The next failure overwrites it.
 */
const char *p2prma_last_error(void);

/**
 * @brief Names the library's version.
 * @return Text like "0.2.0".
 */
const char *p2prma_version(void);

/**
 * @brief Describes a context's paths, devices and addresses, for people to read.
 *
 * For a path that is unavailable it says why, and the remedy.
 *
 * @param context The context.
 * @param text Receives lines of the form "name: value", cut to fit.
 * @param size The room in text.
 * @return The whole description's length, as from snprintf.
 */
int p2prma_context_describe(p2prma_context *context, char *text, size_t size);

/** A count since the context was opened, with a name like "shm.mapped.bytes". */
typedef struct {
	char name[56];
	uint64_t value;
} p2prma_counter;

/**
 * @brief Reads a context's counters: operations and bytes by path and route, connections and errors.
 * @param context The context.
 * @param counters Receives the first max of them.
 * @param max The room in counters.
 * @return How many counters there are, which may exceed max.
 */
int p2prma_context_counters(p2prma_context *context, p2prma_counter *counters, size_t max);

/* ---- Memory for a runtime's allocator hooks ---- */

/**
 * @brief Allocates memory in which regions are as quick as allocated ones.
 *
 * Peers on this host reach a region that is registered within this memory, or within an allocated region, by loads and
 * stores, though p2prma_remote_map() gives -EOPNOTSUPP for it. A forked child shares these pages, as it does an
 * allocated region's. What has not been freed goes when the context closes.
 *
 * @param context The context.
 * @param size How many bytes.
 * @param data Receives their address, which is 64-byte aligned. They are not zeroed.
 * @return 0 or a negative errno value: -ENOMEM where malloc would refuse that much.
 */
int p2prma_memory_alloc(p2prma_context *context, size_t size, void **data);

/**
 * @brief Frees a block from p2prma_memory_alloc(), on any thread. Release the regions within it first.
 * @param context The context that allocated it.
 * @param data The block, or NULL.
 */
void p2prma_memory_free(p2prma_context *context, void *data);

/* ---- Regions: the owner's side ---- */

/**
 * @brief Makes a region of any buffer.
 *
 * It may be heap, stack, static or a mapped file; of any alignment; overlapping others; or empty. It may also be CUDA
 * device, managed or pinned memory, within one allocation. Then close the context before that memory's CUDA context is
 * destroyed.
 *
 * P2PRMA_SHARE_PAGES lets peers on this host reach the buffer's whole pages by loads and stores, as if it were
 * allocated. The pages are moved into shared memory at the same address, and back at release. You promise that nothing
 * else has pinned them, and that no thread writes them during those two calls. They keep their locking, NUMA policy and
 * madvise settings. The flag is ignored for memory that is not private and anonymous, that has MADV_WIPEONFORK, or that
 * another region overlaps. Pages that a later region overlaps move back when that one is released, under the same
 * promise. A forked child gets private copies.
 *
 * @param context The context.
 * @param data The buffer, which must stay valid until the region is released.
 * @param length Its size in bytes.
 * @param flags P2PRMA_READ, P2PRMA_WRITE and P2PRMA_SHARE_PAGES, in any mix.
 * @param region Receives the region.
 * @return 0 or a negative errno value.
 */
int p2prma_region_register(p2prma_context *context, void *data, size_t length, unsigned flags, p2prma_region **region);

/**
 * @brief Makes a region of zeroed shared memory, which peers on this host reach by plain loads and stores.
 * @param context The context.
 * @param length Its size in bytes. The memory is 64-byte aligned, and is freed at release.
 * @param flags P2PRMA_READ and P2PRMA_WRITE, in any mix.
 * @param region Receives the region.
 * @return 0 or a negative errno value: -ENOMEM where malloc would refuse that much.
 */
int p2prma_region_alloc(p2prma_context *context, size_t length, unsigned flags, p2prma_region **region);

/**
 * @brief Makes a narrower region with its own handle, rights, signal and revocation.
 * @param region The parent, which can't be released while it has slices.
 * @param offset Where the slice starts in the parent.
 * @param length Its size in bytes.
 * @param flags Some or all of the parent's rights.
 * @param slice Receives the slice.
 * @return 0, -ERANGE or -EACCES.
 */
int p2prma_region_slice(p2prma_region *region, size_t offset, size_t length, unsigned flags, p2prma_region **slice);

/**
 * @brief Finds a region's memory.
 * @param region The region.
 * @return Its first byte.
 */
void *p2prma_region_data(const p2prma_region *region);

/** What a region's memory is. Device and managed memory take no atomics. */
typedef enum {
	P2PRMA_MEMORY_HOST,
	P2PRMA_MEMORY_PINNED, /**< Host memory that CUDA has allocated or registered. */
	P2PRMA_MEMORY_DEVICE,
	P2PRMA_MEMORY_MANAGED
} p2prma_memory_kind;

/**
 * @brief Says what kind of memory a region was found to be.
 * @param region The region.
 * @return A p2prma_memory_kind, or -EINVAL.
 */
int p2prma_region_kind(const p2prma_region *region);

/** In the place of a GPU's ordinal. */
#define P2PRMA_HOST (-1)

/** Hints for p2prma_region_advise(). */
typedef enum {
	P2PRMA_PREFETCH = 1,	       /**< Move the pages there now. */
	P2PRMA_PREFERRED_LOCATION = 2, /**< Keep them there. */
	P2PRMA_ACCESSED_BY = 3,	       /**< Keep them mapped from there, wherever they are. */
	P2PRMA_READ_MOSTLY = 4	       /**< Let each reader have a copy. */
} p2prma_advice;

/**
 * @brief Gives a hint about where part of a region will be used. It never changes the contents.
 *
 * Managed memory takes every hint, for whole pages, and its prefetch does not wait. For host memory a prefetch faults
 * the pages in before it returns, so that a first transfer runs at full speed. Anything else does nothing.
 *
 * @param region The region.
 * @param offset Where the part starts.
 * @param length Its size in bytes.
 * @param advice The hint.
 * @param device P2PRMA_HOST or a GPU's ordinal.
 * @return 0, -ERANGE, or -EINVAL for an unknown hint or a device that CUDA refuses.
 */
int p2prma_region_advise(p2prma_region *region, size_t offset, size_t length, p2prma_advice advice, int device);

/**
 * @brief Gives a region's handle, to be sent to peers by any means.
 *
 * It carries the host's current addresses, so export again after they have changed.
 *
 * @param region The region.
 * @param handle Receives the handle.
 * @return 0 or a negative errno value.
 */
int p2prma_region_export(p2prma_region *region, p2prma_handle *handle);

/**
 * @brief Revokes a region.
 *
 * Once it has returned 0, no operation touches the memory, and old handles give -ESTALE. No peer has device memory
 * mapped through it any more, so that may be freed.
 *
 * @param region The region, or NULL.
 * @return 0, or -EBUSY if it has slices. After any other failure, keep the memory and call again. -ETIMEDOUT: it is
 * revoked, but a stopped peer has been in mid-copy, or has had device memory mapped, for seconds. -EIO: the NIC refused
 * to deregister it, so peers may still reach it. -ENOMEM: its shared pages could not be moved back.
 */
int p2prma_region_release(p2prma_region *region);

/**
 * @brief Waits for a region's signal, with acquire ordering.
 *
 * The signal starts at 0 and only grows. A wait can't know that its sender died: give it a timeout, and probe the
 * sender with an empty put and a flush.
 *
 * @param region The region.
 * @param at_least The value to wait for.
 * @param timeout_ms How long to wait.
 * @return 0 or -ETIMEDOUT.
 */
int p2prma_signal_wait(p2prma_region *region, uint64_t at_least, int timeout_ms);

/**
 * @brief Reads a region's signal, with acquire ordering.
 * @param region The region.
 * @return The sum of what peers have added.
 */
uint64_t p2prma_signal_read(p2prma_region *region);

/**
 * A message that came with an operation. It takes over 4 KiB, so keep arrays of them off small stacks.
 *
 * With the option departures=on, an empty one whose status is -ECONNRESET says that a connection from its sender was
 * lost, rather than closed or disconnected. There is one for each of the sender's queues that was connected. It follows
 * all that came on that connection, and needs no room in the inbox.
 */
typedef struct {
	size_t length;
	uint64_t sender; /**< The p2prma_context_id() of its origin, by that origin's own word. */
	int status;	 /**< 0, or -ECONNRESET for a departure. */
	int padding;	 /**< Means nothing. */
	unsigned char bytes[P2PRMA_NOTICE_MAX]; /**< 8-byte aligned. Only length of them are written. */
} p2prma_notice;

/**
 * @brief Takes notices from the context's inbox.
 *
 * Notices are never dropped, and those from one queue keep their order.
 *
 * @param context The context.
 * @param notices Receives them.
 * @param max The room in notices.
 * @param timeout_ms How long to wait for the first.
 * @return How many, 0 for none.
 */
int p2prma_notice_receive(p2prma_context *context, p2prma_notice *notices, size_t max, int timeout_ms);

/**
 * @brief Gives a descriptor that is readable while the inbox has notices.
 * @param context The context.
 * @return A level-triggered descriptor for epoll. It is the library's own: don't read or close it.
 */
int p2prma_notice_fd(p2prma_context *context);

/* ---- Handles ---- */

/**
 * @brief Writes a handle as one word of printable ASCII, safe in a shell, a URL and JSON.
 * @param handle The handle.
 * @param text Receives the word.
 * @param size The room in text. P2PRMA_HANDLE_TEXT_SIZE is enough.
 * @return 0 or a negative errno value.
 */
int p2prma_handle_format(const p2prma_handle *handle, char *text, size_t size);

/**
 * @brief Reads a handle's text form, ignoring surrounding white space, a byte-order mark and letter case.
 * @param text The text.
 * @param handle Receives the handle.
 * @return 0, -EBADMSG or -EPROTONOSUPPORT.
 */
int p2prma_handle_parse(const char *text, p2prma_handle *handle);

/**
 * @brief Describes what a handle says, without its secrets, for people to read.
 * @param handle The handle.
 * @param text Receives lines of the form "name: value", cut to fit.
 * @param size The room in text.
 * @return The whole description's length, as from snprintf; -EBADMSG; or -EPROTONOSUPPORT.
 */
int p2prma_handle_describe(const p2prma_handle *handle, char *text, size_t size);

/* ---- Remotes: the origin's side ---- */

/**
 * @brief Imports a handle.
 *
 * It decodes and checks, nothing more: no message, no waiting. A handle of my own context works too.
 *
 * @param context The context.
 * @param handle The handle.
 * @param remote Receives the remote.
 * @return 0, -EBADMSG or -EPROTONOSUPPORT.
 */
int p2prma_remote_import(p2prma_context *context, const p2prma_handle *handle, p2prma_remote **remote);

/**
 * @brief Gives the size of a remote's region.
 * @param remote The remote.
 * @return The size in bytes.
 */
size_t p2prma_remote_length(const p2prma_remote *remote);

/**
 * @brief Names a remote's owner.
 * @param remote The remote.
 * @return That owner's p2prma_context_id(); or 0 for NULL.
 */
uint64_t p2prma_remote_owner(const p2prma_remote *remote);

/**
 * @brief Connects a queue to a remote's owner now, rather than at the first operation.
 * @param queue The queue.
 * @param remote The remote.
 * @param timeout_ms How long to wait.
 * @param path NULL, or receives "shm", "verbs" or "tcp".
 * @return 0, -EHOSTUNREACH or -ETIMEDOUT.
 */
int p2prma_remote_connect(p2prma_queue *queue, p2prma_remote *remote, int timeout_ms, const char **path);

/**
 * @brief Gives up on one owner: closes the queue's connection to it, without waiting for it.
 *
 * What is under way to that owner ends with -ECONNRESET, so its outcome is unknown, and its buffers are yours on
 * return. Other owners are not affected. A later operation connects again, and nothing from the old connection takes
 * effect after it. If the owner has departures=on, this takes up to 250 ms to leave word with its host.
 *
 * @param queue The queue.
 * @param remote Any remote of that owner.
 * @return 0, also if there was no connection; or -EINVAL.
 */
int p2prma_disconnect(p2prma_queue *queue, p2prma_remote *remote);

/**
 * @brief Maps the very pages of an allocated region on this host.
 *
 * They are read-only without P2PRMA_WRITE. They keep their contents and are not reused until the remote is released,
 * even if the owner releases them or dies. After either, a remote that is not yet mapped can't be.
 *
 * @param remote The remote, whose handle must have P2PRMA_READ.
 * @param timeout_ms How long to wait for the first contact with the owner.
 * @param data Receives the address of the region's first byte.
 * @return 0; -EOPNOTSUPP if the region is not allocated, or not by this user on this host; or -ESTALE, -ECONNRESET or
 * -EHOSTUNREACH if the region or its owner has gone.
 */
int p2prma_remote_map(p2prma_remote *remote, int timeout_ms, void **data);

/**
 * @brief Releases a remote. Operations already posted through it still complete.
 * @param remote The remote, or NULL.
 */
void p2prma_remote_release(p2prma_remote *remote);

/* ---- Queues and transfers ---- */

/**
 * @brief Opens a queue. Give each thread its own.
 * @param context The context.
 * @param queue Receives the queue.
 * @return 0 or a negative errno value.
 */
int p2prma_queue_open(p2prma_context *context, p2prma_queue **queue);

/**
 * @brief Flushes a queue for at most five seconds, and closes it.
 * @param queue The queue, or NULL.
 * @return The flush's result. Either way the queue is gone and its buffers are yours.
 */
int p2prma_queue_close(p2prma_queue *queue);

/**
 * @brief Posts a write into a remote region.
 *
 * This and the other posting calls may copy the bytes themselves, but wait only for room in the queue. A buffer is
 * yours again after the flush or its completion; a source, also once a signal that covers it was seen. Plain puts and
 * gets are unordered. Any operation may be held for batching until the next poll, fence or flush, or else for a few
 * milliseconds.
 *
 * The local buffer may be device or managed memory that lies in a region of the queue's context.
 *
 * Within one process, a put's or get's two ends may overlap, but it is no memmove. If they are the same bytes, nothing
 * changes. Otherwise a destination byte is unspecified if the transfer also writes that byte's source. The others are
 * right, and nothing outside the destination is written.
 *
 * @param queue The queue.
 * @param remote The remote.
 * @param offset Where the bytes go in its region.
 * @param source The bytes.
 * @param length How many.
 * @return 0. Range and rights errors come back at once, others here or from the flush.
 */
int p2prma_put(p2prma_queue *queue, p2prma_remote *remote, size_t offset, const void *source, size_t length);

/**
 * @brief Posts a read from a remote region.
 * @param queue The queue.
 * @param remote The remote.
 * @param offset Where the bytes are in its region.
 * @param destination Has the bytes after the flush.
 * @param length How many.
 * @return As from p2prma_put().
 */
int p2prma_get(p2prma_queue *queue, p2prma_remote *remote, size_t offset, void *destination, size_t length);

/**
 * @brief Posts a put that then adds to the region's signal.
 *
 * It arrives with no further call on either side. The signal is seen only after this transfer, and all that this queue
 * posted to that owner before it, has finished with the owner's memory. It never vouches for lost data: while the
 * failure of an earlier operation without a cookie is yet to be reported, later signals and notices to that owner fail
 * with -ECANCELED.
 *
 * @param queue The queue.
 * @param remote The remote.
 * @param offset Where the bytes go in its region.
 * @param source The bytes.
 * @param length How many; may be 0.
 * @param add What to add to the signal.
 * @return As from p2prma_put().
 */
int p2prma_put_signal(p2prma_queue *queue, p2prma_remote *remote, size_t offset, const void *source, size_t length,
		      uint64_t add);

/**
 * @brief Posts a get that then adds to the region's signal, with the promises of p2prma_put_signal().
 * @param queue The queue.
 * @param remote The remote.
 * @param offset Where the bytes are in its region.
 * @param destination Has the bytes after the flush.
 * @param length How many; may be 0.
 * @param add What to add to the signal.
 * @return As from p2prma_put().
 */
int p2prma_get_signal(p2prma_queue *queue, p2prma_remote *remote, size_t offset, void *destination, size_t length,
		      uint64_t add);

/**
 * @brief Posts an atomic addition to a 64-bit word.
 *
 * It is atomic against every other atomic on that word, whatever its operation and path, and against the owner's own
 * C11 atomics.
 *
 * @param queue The queue.
 * @param remote The remote.
 * @param offset Where the word is. Its address at the owner must be a multiple of 8.
 * @param add What to add.
 * @param previous NULL, or has the old value after the flush.
 * @return As from p2prma_put(); -EINVAL for a misaligned word.
 */
int p2prma_fetch_add(p2prma_queue *queue, p2prma_remote *remote, size_t offset, uint64_t add, uint64_t *previous);

/**
 * @brief Posts an atomic compare-and-swap on a 64-bit word, with the promises of p2prma_fetch_add().
 * @param queue The queue.
 * @param remote The remote.
 * @param offset Where the word is. Its address at the owner must be a multiple of 8.
 * @param expected The value that it must have.
 * @param desired The value that it then gets.
 * @param previous NULL, or has the old value after the flush.
 * @return As from p2prma_put(); -EINVAL for a misaligned word.
 */
int p2prma_compare_swap(p2prma_queue *queue, p2prma_remote *remote, size_t offset, uint64_t expected, uint64_t desired,
			uint64_t *previous);

/**
 * @brief Makes what follows take effect after what came before, for each owner. It does not wait.
 * @param queue The queue.
 * @return 0.
 */
int p2prma_fence(p2prma_queue *queue);

/**
 * @brief Waits until every posted operation is visible at its owner or has failed.
 *
 * A dead owner is a failure on every path. An operation with a cookie reports through its completion alone, which the
 * flush leaves be.
 *
 * @param queue The queue.
 * @param timeout_ms How long to wait.
 * @return 0, or the first failure not yet reported, which stands for all those so far. After -ETIMEDOUT the rest are
 * still under way: flush again.
 */
int p2prma_flush(p2prma_queue *queue, int timeout_ms);

/** Actions. Those from P2PRMA_LOAD on are atomics, which go element by element. */
enum {
	P2PRMA_PUT = 16, /**< No mix of region flags is an action, so P2PRMA_READ here gives -EINVAL. */
	P2PRMA_GET,
	P2PRMA_LOAD, /**< Into previous or, if that is NULL, packed into local. */
	P2PRMA_SWAP,
	P2PRMA_COMPARE_SWAP, /**< Compares bits, also for floats. */
	P2PRMA_ADD,
	P2PRMA_MIN, /**< Treats NaN as fmin does. */
	P2PRMA_MAX, /**< Treats NaN as fmax does. */
	P2PRMA_AND, /**< Integers only, as are OR and XOR. */
	P2PRMA_OR,
	P2PRMA_XOR
};

/** Element types. P2PRMA_BYTE is not for atomics. */
enum { P2PRMA_BYTE, P2PRMA_I32, P2PRMA_U32, P2PRMA_I64, P2PRMA_U64, P2PRMA_F32, P2PRMA_F64 };

/** One part of a list: see p2prma_op. */
typedef struct {
	p2prma_remote *remote; /**< Any region of the operation's owner. NULL means the operation's own. */
	size_t offset;	       /**< In bytes. */
	void *local;
	size_t count; /**< Of the operation's type. May be 0. */
} p2prma_piece;

/**
 * Any operation. Zero means unused. Fill one in once, and it is a typed view: submit it again with another offset.
 * A signal or notice alone is a P2PRMA_PUT with a count of 0.
 *
 * With pieces it is a list, and its own offset, count, local, rows and strides must be 0. Any action but
 * P2PRMA_COMPARE_SWAP may have them, and any number. They are unordered among themselves. previous is packed in their
 * order, and local_region, if given, holds them all. The array is not copied. It, the remotes that it names and its
 * buffers, however small, are yours again only at the list's completion or, without a cookie, at the flush.
 *
 * Every piece is checked before any byte moves, and an error names the piece, counting from 0. A later failure, such as
 * a released region, may leave other pieces done. A list has one completion, which is its first failure. Its signal,
 * which goes to the operation's own remote, and its notice come once, after every piece, and not at all if any failed.
 */
typedef struct {
	uint32_t action;
	uint32_t type;
	p2prma_remote *remote;
	size_t offset;		     /**< In bytes. */
	size_t count;		     /**< Of type, in each row. */
	void *local;		     /**< Source, destination or operands. */
	p2prma_region *local_region; /**< If given, local lies in it. Optional, also for a GPU region's memory. */
	const void *expected;	     /**< For P2PRMA_COMPARE_SWAP; laid out like local. */
	void *previous;		     /**< Receives an atomic's old values, packed. */
	size_t rows;		     /**< Of a 2-D tile; 0 means 1. */
	size_t local_stride;	     /**< Bytes from row to row; 0 means packed. */
	size_t remote_stride;	     /**< Likewise. */
	uint64_t signal_add;	     /**< Once for the whole operation. */
	const void *notice;	     /**< A message for the owner, ordered like a signal. */
	size_t notice_length;	     /**< At most P2PRMA_NOTICE_MAX. */
	void *cookie;		     /**< Not NULL: exactly one completion, whatever happens. */
	const p2prma_piece *pieces;  /**< Makes it a list. */
	size_t piece_count;
	uint64_t reserved[2]; /**< Must be zero. */
} p2prma_op;

/**
 * @brief Posts operations without ever waiting.
 *
 * Descriptors and notices are copied, but not lists' pieces. A call copies about 1 MiB of data at most, so it may
 * accept only a prefix even when there is room: submit the others again. What is left of an accepted operation proceeds
 * with no further call.
 *
 * @param queue The queue.
 * @param ops The descriptors.
 * @param count How many.
 * @return The length of the prefix that it accepted, or the error of ops[0]: -EAGAIN when the queue, or the owner's
 * inbox, has no room.
 */
int p2prma_submit(p2prma_queue *queue, const p2prma_op *ops, size_t count);

/** The end of an operation: its effect is visible at the owner and its buffers are yours, or it failed. */
typedef struct {
	void *cookie;
	int status; /**< 0 or a negative errno value. */
} p2prma_completion;

/**
 * @brief Takes completions from a queue, in no promised order.
 *
 * An unreported failure without a cookie comes with a NULL one. A wait also ends, perhaps with 0, when there is room
 * again after -EAGAIN.
 *
 * @param queue The queue.
 * @param completions Receives them.
 * @param max The room in completions.
 * @param timeout_ms How long to wait for the first.
 * @return How many, 0 for none.
 */
int p2prma_queue_poll(p2prma_queue *queue, p2prma_completion *completions, size_t max, int timeout_ms);

/**
 * @brief Gives a descriptor that is readable while the queue has completions, or has room again after -EAGAIN.
 *
 * The news of room lasts until the next p2prma_queue_poll(), or p2prma_submit() to the owner that had none.
 *
 * @param queue The queue.
 * @return A level-triggered descriptor for epoll. It is the library's own: don't read or close it.
 */
int p2prma_queue_fd(p2prma_queue *queue);

/** What p2prma_wait() waits for, and reports. */
enum {
	P2PRMA_COMPLETIONS = 1, /**< What p2prma_queue_fd() would tell of. */
	P2PRMA_NOTICES = 2,	/**< What p2prma_notice_fd() would tell of, for the queue's context. */
	P2PRMA_WOKEN = 4	/**< A p2prma_wake(), which ends any wait. */
};

/**
 * @brief Makes progress, and then sleeps, until there are completions or notices, or a wake. It takes neither.
 * @param queue The queue.
 * @param events P2PRMA_COMPLETIONS and P2PRMA_NOTICES, in any mix. With neither, it waits only for a wake.
 * @param timeout_ms How long to wait.
 * @return Those that are ready, with P2PRMA_WOKEN after a wake; 0 if the time ran out; or -EINVAL.
 */
int p2prma_wait(p2prma_queue *queue, unsigned events, int timeout_ms);

/**
 * @brief Ends the queue's current p2prma_wait(), or else its next.
 *
 * Wakes merge, and are used up when a wait reports them. Any thread, and a signal handler, may call this while the
 * queue is open.
 *
 * @param queue The queue.
 */
void p2prma_wake(p2prma_queue *queue);

#ifdef __cplusplus
}
#endif
#endif
