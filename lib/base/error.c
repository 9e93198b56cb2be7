/* SPDX-License-Identifier: BSD-3-Clause */
#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

static thread_local char error_text[ERROR_TEXT_SIZE];
static thread_local char cause_text[ERROR_TEXT_SIZE];

const char *p2prma_last_error()
{
	return error_text[0] ? error_text : "no call on this thread has failed";
}

const char *last_cause()
{
	return cause_text;
}

/* A caller that polls meets "not yet" all the time, and printf would take longer than its poll. */
[[gnu::format(printf, 2, 0)]] static void format_text(char text[ERROR_TEXT_SIZE], const char *format, va_list arguments)
{
	bool quotes = !strcmp(format, "%s");
	if (quotes || !strchr(format, '%')) {
		const char *plain = quotes ? va_arg(arguments, const char *) : format;
		size_t length = strnlen(plain, ERROR_TEXT_SIZE - 1);
		((char *)memmove(text, plain, length))[length] = '\0';
	} else {
		char fresh[ERROR_TEXT_SIZE]; /* The arguments may quote the text. */
		vsnprintf(fresh, sizeof(fresh), format, arguments);
		memcpy(text, fresh, sizeof(fresh));
	}
}

void error_set(const char *format, ...)
{
	va_list arguments;
	va_start(arguments);
	format_text(error_text, format, arguments);
	va_end(arguments);
}

void cause_set(const char *format, ...)
{
	va_list arguments;
	va_start(arguments);
	format_text(cause_text, format, arguments);
	va_end(arguments);
}

void cause_set_system(const char *doing, int code)
{
	char scratch[128];
	cause_set("cannot %s: %s%s", doing, strerror_r(code, scratch, sizeof(scratch)),
		  code == EMFILE ? "; raise the limit on descriptors (ulimit -n)" : "");
}

void log_line(enum log_level wanted, enum log_level level, const char *format, ...)
{
	static const char *const names[] = {[LOG_WARN] = "warning", [LOG_INFO] = "info", [LOG_DEBUG] = "debug"};
	if (level > wanted)
		return;
	defer_cancellation();
	char line[2 * ERROR_TEXT_SIZE];
	va_list arguments;
	va_start(arguments);
	vsnprintf(line, sizeof(line), format, arguments);
	va_end(arguments);
	fprintf(stderr, "p2prma[%d] %s: %s\n", getpid(), names[level], line);
}

void text_add(struct text *text, const char *format, ...)
{
	size_t room = text->length < text->size ? text->size - text->length : 0;
	va_list arguments;
	va_start(arguments);
	int added = vsnprintf(room ? text->bytes + text->length : nullptr, room, format, arguments);
	va_end(arguments);
	text->length += (size_t)MAX(added, 0);
}
