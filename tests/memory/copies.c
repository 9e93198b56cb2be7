/* SPDX-License-Identifier: BSD-3-Clause */
/* The library's copies against memcpy, at seeded lengths and alignments. Each must touch its own bytes alone. */
#include "harness.h"

#include "base/copy.h"

constexpr size_t ROOM = 256 * KIB;

struct sheet {
	char *source, *actual, *expected;
	uint64_t random;
};

static struct sheet sheet_open(void)
{
	return (struct sheet){pattern(ROOM, 1), scratch(ROOM), scratch(ROOM),
			      strtoull(getenv("TEST_SEED") ?: "1", nullptr, 0)};
}

static void expect_same_and_clear(const struct sheet *sheet)
{
	check_bytes(sheet->actual, sheet->expected, ROOM);
	memset(sheet->actual, 0, ROOM);
	memset(sheet->expected, 0, ROOM);
}

/* Near a length at which the method changes, or anywhere below one. */
static size_t random_length(struct sheet *sheet)
{
	static const size_t limits[] = {64, 512, 3 * KIB, 12 * KIB, 16 * KIB};
	size_t limit = limits[random_below(&sheet->random, COUNT_OF(limits))];

	return random_below(&sheet->random, 2) ? limit - 64 + random_below(&sheet->random, 400)
					       : random_below(&sheet->random, limit);
}

static size_t random_shift(struct sheet *sheet)
{
	return random_below(&sheet->random, 2) ? 0 : random_below(&sheet->random, 130);
}

Standalone(copies, of_any_rows_at_any_alignment)
{
	struct sheet sheet = sheet_open();

	for (size_t round = 0; round < scaled(4000); round++) {
		size_t width = random_length(&sheet), rows = round % 2 ? 1 : 1 + random_below(&sheet.random, 14);
		size_t to = random_shift(&sheet), to_stride = width + random_shift(&sheet);
		size_t from_stride = width + random_shift(&sheet);
		const char *from = sheet.source + random_shift(&sheet);

		if (to_stride == width && random_below(&sheet.random, 2))
			pack_past_caches(sheet.actual + to, from, from_stride, width, rows);
		else
			copy_rows(sheet.actual + to, to_stride, from, from_stride, width, rows);
		for (size_t row = 0; row < rows; row++)
			memcpy(sheet.expected + to + row * to_stride, from + row * from_stride, width);
		expect_same_and_clear(&sheet);
	}
}

Standalone(copies, in_a_batch_whose_length_changes)
{
	struct sheet sheet = sheet_open();

	for (size_t round = 0; round < scaled(1000); round++) {
		struct copy_batch batch = {};

		for (size_t i = 0, to = 0, length = 0; i < 14; i++, to += length + random_shift(&sheet)) {
			const char *from = sheet.source + random_below(&sheet.random, ROOM / 2);

			length = i && random_below(&sheet.random, 6) ? length : random_length(&sheet);
			copy_batch_add(&batch, sheet.actual + to, from, length);
			memcpy(sheet.expected + to, from, length);
		}
		copy_batch_end(&batch);
		expect_same_and_clear(&sheet);
	}
}
