/* SPDX-License-Identifier: BSD-3-Clause */
/* Messages about failures, and the log. */
#pragma once

#include "base/common.h"

constexpr size_t ERROR_TEXT_SIZE = 512;

[[gnu::cold]] void error_set(const char *format, ...) printf_like(1);
[[gnu::cold]] void cause_set(const char *format, ...) printf_like(1);
const char *last_cause();

/* The failure of a public call: sets p2prma_last_error() and gives -code. */
#define fail(code, ...) (error_set(__VA_ARGS__), -(code))

/* A failure inside the library, which may concern no caller on this thread: sets last_cause() and gives -code. */
#define fault(code, ...) (cause_set(__VA_ARGS__), -(code))

[[gnu::cold]] void cause_set_system(const char *doing, int code);

/* A fault from errno, with the remedy where there is one. */
static inline int system_fault(const char *doing)
{
	int code = errno > 0 ? errno : EIO;
	cause_set_system(doing, code);
	return -code;
}

/* Makes the last fault, if `status` is one, the failure of a public call. */
static inline int surface(int status)
{
	if (unlikely(status < 0))
		error_set("%s", last_cause());
	return status;
}

enum log_level { LOG_OFF, LOG_WARN, LOG_INFO, LOG_DEBUG };

/* Writes one line to stderr if `level` is within `wanted`. */
void log_line(enum log_level wanted, enum log_level level, const char *format, ...) printf_like(3);

/* Text that grows as with snprintf: `length` counts what did not fit, too. */
struct text {
	char *bytes;
	size_t size, length;
};

void text_add(struct text *text, const char *format, ...) printf_like(2);
