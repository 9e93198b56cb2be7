/* SPDX-License-Identifier: BSD-3-Clause */
#include "size.h"
#include <ctype.h>
#include <errno.h>
#include <stdckdint.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const char *skip_space(const char *text)
{
	while (isspace((unsigned char)*text))
		text++;
	return text;
}

bool size_parse(const char *text, size_t *size)
{
	static const char units[] = "kmgt";
	char *end;

	text = skip_space(text);
	if (!isdigit((unsigned char)*text))
		return false;
	errno = 0;
	unsigned long long number = strtoull(text, &end, 10), scale = 1;
	if (errno)
		return false;

	text = skip_space(end);
	const char *unit = *text ? strchr(units, tolower((unsigned char)*text)) : nullptr;
	if (unit) {
		scale <<= 10 * (unit - units + 1);
		text += strncasecmp(text + 1, "ib", 2) == 0 ? 3 : 1;
	} else if (*text == 'B' || *text == 'b') {
		text++;
	}
	return !*skip_space(text) && !ckd_mul(size, number, scale);
}
