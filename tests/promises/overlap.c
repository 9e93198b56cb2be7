/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * A transfer whose two ends overlap in one process. A destination byte is right unless the transfer also writes its
 * source, and a byte that is its own source stays as it is. Nothing outside the destination changes.
 */
#include "harness.h"

constexpr size_t MARGIN = 256;

/* Rows of `width` bytes from one place in the region to another. */
struct shape {
	size_t from, to, width, rows, stride;
};

static bool is_written(const struct shape *shape, size_t at)
{
	return at >= shape->to && (at - shape->to) / shape->stride < shape->rows &&
	       (at - shape->to) % shape->stride < shape->width;
}

static void try_shape(p2prma_queue *queue, const struct target *mine, struct shape shape, unsigned variant)
{
	size_t span = (shape.from > shape.to ? shape.from : shape.to) + shape.rows * shape.stride + MARGIN;
	unsigned char *before = malloc(span), *data = mine->data;
	bool get = variant & 1;
	p2prma_op op = {.action = get ? P2PRMA_GET : P2PRMA_PUT,
			.remote = mine->remote,
			.offset = get ? shape.from : shape.to,
			.count = shape.width,
			.local = data + (get ? shape.to : shape.from),
			.local_region = mine->region,
			.rows = shape.rows,
			.local_stride = shape.stride,
			.remote_stride = shape.stride};

	check(before && span <= mine->length);
	fill_pattern(before, span, span + variant);
	memcpy(data, before, span);
	if (variant & 2 || shape.rows > 1)
		check_ok(perform(queue, op));
	else if (get)
		check_ok(outcome(queue, p2prma_get(queue, op.remote, op.offset, op.local, op.count)));
	else
		check_ok(outcome(queue, p2prma_put(queue, op.remote, op.offset, op.local, op.count)));
	for (size_t at = 0; at < span; at++) {
		size_t source = is_written(&shape, at) ? at - shape.to + shape.from : at;

		if (data[at] != before[source] && (source == at || !is_written(&shape, source)))
			fail("byte %zu is wrong after a %s of %zu rows of %zu bytes from %zu to %zu", at,
			     get ? "get" : "put", shape.rows, shape.width, shape.from, shape.to);
	}
	free(before);
}

static void try_shifts(p2prma_queue *queue, const struct target *mine, size_t width, size_t rows, size_t stride)
{
	const size_t shifts[] = {0, 1, 33, width / 2, width - 1, width, stride + 1};
	unsigned variant = 0;

	for (size_t i = 0; i < COUNT_OF(shifts); i++, variant += 2)
		for (unsigned get = 0; get < 2; get++) {
			size_t low = MARGIN, high = MARGIN + shifts[i];

			try_shape(queue, mine, (struct shape){low, high, width, rows, stride}, variant + get);
			try_shape(queue, mine, (struct shape){high, low, width, rows, stride}, variant + 2 + get);
		}
}

static void overlap_through(p2prma_context *importer, struct rig *rig)
{
	const size_t widths[] = {1, 8, 24, 64, 200, 1000, 5000, 70001, scaled(3 * MIB) + 1};
	struct target mine = {.memory = rig->memory, .length = 2 * scaled(3 * MIB) + MIB, .rights = READ_WRITE};
	p2prma_queue *queue = queue_open(importer);

	target_create(rig->context, &mine);
	mine.remote = remote_import(importer, &mine.handle);
	if (importer != rig->context)
		mine.region = nullptr;
	for (size_t i = 0; i < COUNT_OF(widths); i++)
		try_shifts(queue, &mine, widths[i], 1, widths[i]);
	try_shifts(queue, &mine, 8, 100, 16);
	try_shifts(queue, &mine, 300, 20, 700);
	try_shifts(queue, &mine, 20000, 3, 50000);
}

Scenario(overlap, in_one_context, ANY_MEMORY)
{
	overlap_through(rig->context, rig);
}

Scenario(overlap, between_two_contexts, BOTH_MEMORIES)
{
	p2prma_context *other = context_open(nullptr);

	overlap_through(other, rig);
	check_ok(p2prma_context_close(other));
}
