/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * No part of the API; p2prma.h includes it. A small operation on mapped memory takes little longer than a function
 * call, so its one implementation is here, for the library and for GCC to compile into programs.
 *
 * That puts the two structures in the ABI. A later library can still send every call to itself, by leaving
 * `small_reach` at 0 and `settled_at` wrong.
 */
#ifndef P2PRMA_INLINE_H
#define P2PRMA_INLINE_H
#pragma GCC system_header

#define P2PRMA_SMALL_MAX_ 64
#define P2PRMA_ALIVE_MAX_ 0x3fffffffU /* The kernel sets a higher bit in a robust mutex whose holder has died. */
#define P2PRMA_HELPER_ extern __inline __attribute__((__gnu_inline__, __always_inline__))
/* Keeps its own branch, which costs less than the flag arithmetic that would merge it with its neighbours. */
#define P2PRMA_RARELY_(condition)                                                                                      \
	__extension__({                                                                                                \
		__asm__ __volatile__("");                                                                              \
		__builtin_expect(!!(condition), 0);                                                                    \
	})

#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__) && !defined(P2PRMA_NO_INLINE)
#define P2PRMA_INLINES_
/* GCC weighs each of the builtins below like a call, and would then not inline a program's own wrappers. */
#define P2PRMA_LOAD_(object, order) (*(volatile __typeof__(object) *)&(object))
#define P2PRMA_STORE_(word, value, order)                                                                              \
	__asm__ __volatile__("mov{q %1, %0| %0, %1}" : "=m"(word) : "er"((uint64_t)(value)) : "memory")
#define P2PRMA_FENCE_(kind, order) __asm__ __volatile__("" : : : "memory")
#else
#define P2PRMA_LOAD_(object, order) __atomic_load_n(&(object), order)
#define P2PRMA_STORE_(word, value, order) __atomic_store_n(&(word), value, order)
#define P2PRMA_FENCE_(kind, order) __atomic_##kind##_fence(order)
#endif

/* How a queue begins. The arrays are for operations that leave no store undrained, and for those that do. */
struct p2prma_queue_head_ {
	uint64_t settled_at; /* A flush has nothing to do while operations[1] equals it. */
	uint64_t operations[2], bytes[2];
};

/* How a remote begins. */
struct p2prma_remote_head_ {
	size_t small_reach[2]; /* Set last: in how many bytes from `mapped_start` a small get, and put, may begin. */
	size_t mapped_start;
	char *mapped_base; /* Where offset 0 would be. */
	size_t lane_place; /* The offset of its lanes in any queue. An open lane points to a hazard. */
	uint64_t key;
	const uint64_t *live_key;
	const uint32_t *life;
};

/* For a counter with one writer at a time, which any thread may read. */
P2PRMA_HELPER_ void p2prma_count_(void *counter, uint64_t amount)
{
	uint64_t *word = (uint64_t *)counter;
#if defined(__x86_64__)
	__asm__("add{q %1, %0| %0, %1}" : "+m"(*word) : "er"(amount)); /* Compilers make three instructions of it. */
#else
	__atomic_store_n(word, __atomic_load_n(word, __ATOMIC_RELAXED) + amount, __ATOMIC_RELAXED);
#endif
}

/* Returns whether the region and its owner are still there. Either way, p2prma_leave_ follows. */
P2PRMA_HELPER_ int p2prma_enter_(void *hazard, const p2prma_remote *remote)
{
	const struct p2prma_remote_head_ *head = (const struct p2prma_remote_head_ *)remote;
	uint64_t key = head->key;
	P2PRMA_STORE_(*(uint64_t *)hazard, key, __ATOMIC_RELAXED);
	P2PRMA_FENCE_(signal, __ATOMIC_SEQ_CST); /* Pairs with the membarrier in the owner's slot_revoke. */
	/* Plain loads, which the barrier keeps fresh, fold into their comparisons. */
	return !P2PRMA_RARELY_(*head->live_key != key) && !P2PRMA_RARELY_(*head->life > P2PRMA_ALIVE_MAX_);
}

P2PRMA_HELPER_ void p2prma_leave_(void *hazard)
{
	P2PRMA_STORE_(*(uint64_t *)hazard, 0, __ATOMIC_RELEASE); /* Pairs with the owner's slots_hazard_on. */
}

/* Starts an operation on a range that is mapped, with the right. Returns its hazard, or NULL if it may not go. */
P2PRMA_HELPER_ void *p2prma_begin_(p2prma_queue *queue, const p2prma_remote *remote, int lane)
{
	size_t place = ((const struct p2prma_remote_head_ *)remote)->lane_place;
	void *hazard = P2PRMA_LOAD_(((void **)((char *)queue + place))[lane], __ATOMIC_RELAXED);
	if (P2PRMA_RARELY_(!hazard))
		return NULL;
	if (__builtin_expect(p2prma_enter_(hazard, remote), 1))
		return hazard;
	p2prma_leave_(hazard);
	return NULL;
}

P2PRMA_HELPER_ int p2prma_end_(p2prma_queue *queue, void *hazard, size_t length, int undrained)
{
	struct p2prma_queue_head_ *head = (struct p2prma_queue_head_ *)queue;
	p2prma_leave_(hazard);
	p2prma_count_(&head->operations[undrained], 1);
	p2prma_count_(&head->bytes[undrained], length);
	return 0;
}

P2PRMA_HELPER_ char *p2prma_at_(const p2prma_remote *remote, size_t offset)
{
	return P2PRMA_LOAD_(((const struct p2prma_remote_head_ *)remote)->mapped_base, __ATOMIC_RELAXED) + offset;
}

/* One comparison that is enough for any small length, but at the region's very end. */
P2PRMA_HELPER_ int p2prma_reaches_small_(const p2prma_remote *remote, size_t offset, int stores)
{
	const struct p2prma_remote_head_ *head = (const struct p2prma_remote_head_ *)remote;
	size_t reach = P2PRMA_LOAD_(head->small_reach[stores], __ATOMIC_ACQUIRE); /* Pairs with map_shared_pages. */
	return offset - P2PRMA_LOAD_(head->mapped_start, __ATOMIC_RELAXED) < reach;
}

P2PRMA_HELPER_ int p2prma_is_settled_(const p2prma_queue *queue)
{
	const struct p2prma_queue_head_ *head = (const struct p2prma_queue_head_ *)queue;
	P2PRMA_FENCE_(thread, __ATOMIC_ACQUIRE); /* For mapped gets; pairs with their writer's drain_stores. */
	return head->operations[1] == head->settled_at;
}

#ifdef P2PRMA_INLINES_
#define P2PRMA_INLINE_ extern __inline __attribute__((__gnu_inline__))
#define P2PRMA_IN_LIBRARY_(name) __typeof__(name) name##_in_library_ __asm__(#name) __attribute__((__noplt__))

P2PRMA_IN_LIBRARY_(p2prma_put);
P2PRMA_IN_LIBRARY_(p2prma_get);
P2PRMA_IN_LIBRARY_(p2prma_fetch_add);
P2PRMA_IN_LIBRARY_(p2prma_flush);

/* Only a length that the compiler knows is copied more quickly here than in the library. */
P2PRMA_HELPER_ void *p2prma_begin_small_(p2prma_queue *queue, const p2prma_remote *remote, size_t offset,
					 const void *local, size_t length, int stores)
{
	if (!__builtin_constant_p(length) || length > P2PRMA_SMALL_MAX_ || P2PRMA_RARELY_(!remote) ||
	    P2PRMA_RARELY_(!p2prma_reaches_small_(remote, offset, stores)) || P2PRMA_RARELY_(!queue) ||
	    P2PRMA_RARELY_(!local))
		return NULL;
	return p2prma_begin_(queue, remote, 0);
}

P2PRMA_INLINE_ int p2prma_put(p2prma_queue *queue, p2prma_remote *remote, size_t offset, const void *source,
			      size_t length)
{
	void *hazard = p2prma_begin_small_(queue, remote, offset, source, length, 1);
	if (__builtin_expect(!hazard, 0))
		return p2prma_put_in_library_(queue, remote, offset, source, length);
	__builtin_memcpy(p2prma_at_(remote, offset), source, length);
	return p2prma_end_(queue, hazard, length, 1);
}

P2PRMA_INLINE_ int p2prma_get(p2prma_queue *queue, p2prma_remote *remote, size_t offset, void *destination,
			      size_t length)
{
	void *hazard = p2prma_begin_small_(queue, remote, offset, destination, length, 0);
	if (__builtin_expect(!hazard, 0))
		return p2prma_get_in_library_(queue, remote, offset, destination, length);
	__builtin_memcpy(destination, p2prma_at_(remote, offset), length);
	return p2prma_end_(queue, hazard, length, 0);
}

P2PRMA_INLINE_ int p2prma_fetch_add(p2prma_queue *queue, p2prma_remote *remote, size_t offset, uint64_t add,
				    uint64_t *previous)
{
	int may_fetch = remote && p2prma_reaches_small_(remote, offset, 0);
	uint64_t *word = may_fetch ? (uint64_t *)p2prma_at_(remote, offset) : NULL, old;
	void *hazard = (uintptr_t)word % 8 ? NULL : p2prma_begin_small_(queue, remote, offset, word, 8, 1);
	if (__builtin_expect(!hazard, 0))
		return p2prma_fetch_add_in_library_(queue, remote, offset, add, previous);
	old = __atomic_fetch_add(word, add, __ATOMIC_SEQ_CST);
	if (previous)
		*previous = old;
	return p2prma_end_(queue, hazard, 8, 0);
}

P2PRMA_INLINE_ int p2prma_flush(p2prma_queue *queue, int timeout_ms)
{
	if (__builtin_expect(queue && p2prma_is_settled_(queue), 1))
		return 0;
	return p2prma_flush_in_library_(queue, timeout_ms);
}
#endif
#endif
