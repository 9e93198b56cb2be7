/* SPDX-License-Identifier: BSD-3-Clause */
/* info and inspect: the library's own descriptions. */
#include "command.h"
#include <err.h>
#include <stdio.h>
#include <stdlib.h>

static char *allocate_text(size_t size)
{
	char *text = malloc(size);

	if (!text)
		err(EXIT_FAILURE, "malloc");
	return text;
}

void run_info(const struct request *request)
{
	p2prma_context *context;

	check(p2prma_context_open(request->options, &context));

	size_t size = (size_t)check(p2prma_context_describe(context, nullptr, 0)) + 1;
	char *text = allocate_text(size);

	check(p2prma_context_describe(context, text, size));
	fputs(text, stdout);
	free(text);
	check(p2prma_context_close(context));
}

void run_inspect(const struct request *request)
{
	p2prma_handle handle = handle_from(request->handle);
	size_t size = (size_t)check(p2prma_handle_describe(&handle, nullptr, 0)) + 1;
	char *text = allocate_text(size);

	check(p2prma_handle_describe(&handle, text, size));
	fputs(text, stdout);
	free(text);
}
