/* SPDX-License-Identifier: BSD-3-Clause */
/* The command line. */
#include "command.h"
#include "size.h"
#include <argp.h>
#include <err.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_TIMEOUT_SECONDS = 60 };

static const struct command {
	const char *name;
	void (*run)(const struct request *request);
	bool needs_handle;
	enum { NO_FILE, OPTIONAL_FILE, REQUIRED_FILE } file;
	const char *option_keys;
} commands[] = {
	{"info", run_info, false, NO_FILE, "O"},
	{"inspect", run_inspect, true, NO_FILE, ""},
	{"expose", run_expose, false, REQUIRED_FILE, "Owq"},
	{"get", run_get, true, OPTIONAL_FILE, "Ooltq"},
	{"put", run_put, true, OPTIONAL_FILE, "Ooltq"},
};

static const struct argp_option options[] = {
	{"writable", 'w', nullptr, 0, "expose: let peers change the file too", 0},
	{"offset", 'o', "SIZE", 0, "get, put: start this far into the region (default 0)", 0},
	{"length", 'l', "SIZE", 0, "get, put: move this many bytes (default: all)", 0},
	{"timeout", 't', "SECONDS", 0, "get, put: give up on an owner that stalls this long (default 60)", 0},
	{"options", 'O', "WORDS", 0, "The library's settings, like \"paths=tcp interface=ib0\"", 0},
	{"quiet", 'q', nullptr, 0, "Show no progress bar or hint", 0},
	{},
};

static const char usage[] = "info\n"
			    "inspect HANDLE\n"
			    "expose FILE\n"
			    "get HANDLE [FILE]\n"
			    "put HANDLE [FILE]";

static const char help[] =
	"Move files over RDMA, shared memory or TCP, and see what p2prma can use here.\n"
	"\n"
	"Commands:\n"
	"  info      show each path, device, interface and limit\n"
	"  inspect   show what a handle says, without its secret\n"
	"  expose    print a handle for FILE, and serve it until interrupted\n"
	"  get       copy from a handle's region to FILE or standard output\n"
	"  put       copy from FILE or standard input to a handle's region\n"
	"\n"
	"Options:"
	"\v"
	"HANDLE is a handle's text, a file that holds it, or - for standard input. Whoever has a handle can reach its "
	"region, and arguments show in ps, so prefer a file. A SIZE is like 4096, 4k or 1MiB.\n"
	"\n"
	"The exit status is 0 for success, 1 for a failure and 2 for a wrong command line.\n"
	"\n"
	"Examples:\n"
	"  $ p2prma expose data.bin > data.handle\n"
	"  $ p2prma get data.handle copy.bin\n"
	"  $ p2prma get --offset 1M --length 64 data.handle | od -c\n"
	"  $ p2prma expose --writable disk.img > disk.handle\n"
	"  $ gzip -dc image.gz | p2prma put disk.handle";

struct parser {
	const struct command *command;
	struct request request;
	bool given[sizeof(options) / sizeof(*options)];
};

int check(int status)
{
	if (status >= 0)
		return status;
	progress_interrupt();
	errx(EXIT_FAILURE, "%s", p2prma_last_error());
}

static size_t parse_size(struct argp_state *state, const char *option, const char *text)
{
	size_t size = 0;

	if (!size_parse(text, &size))
		argp_error(state, "--%s needs a size like 4096, 4k or 1MiB, not '%s'", option, text);
	return size;
}

static int parse_seconds(struct argp_state *state, const char *text)
{
	char *end;
	long seconds = strtol(text, &end, 10);

	if (*end || seconds < 1 || seconds > INT_MAX / 1000)
		argp_error(state, "--timeout needs whole seconds from 1 to %d, not '%s'", INT_MAX / 1000, text);
	return (int)seconds;
}

static void take_argument(struct argp_state *state, struct parser *parser, const char *argument)
{
	if (!parser->command) {
		for (size_t i = 0; i < sizeof(commands) / sizeof(*commands); i++)
			if (strcmp(argument, commands[i].name) == 0)
				parser->command = &commands[i];
		if (!parser->command)
			argp_error(state, "the command must be info, inspect, expose, get or put");
	} else if (parser->command->needs_handle && !parser->request.handle) {
		parser->request.handle = argument;
	} else if (parser->command->file != NO_FILE && !parser->request.file) {
		parser->request.file = argument;
	} else {
		argp_error(state, "too many arguments for %s", parser->command->name);
	}
}

static void finish_request(struct argp_state *state, struct parser *parser)
{
	const struct command *command = parser->command;
	struct request *request = &parser->request;

	if (command->needs_handle && !request->handle)
		argp_error(state, "%s needs a handle", command->name);
	if (command->file == REQUIRED_FILE && !request->file)
		argp_error(state, "%s needs a file", command->name);
	if (!request->file)
		request->file = "-";
	if (command->run == run_put && is_standard_stream(request->handle) && is_standard_stream(request->file))
		argp_error(state, "the handle and the data can't both come from standard input");
	for (size_t i = 0; options[i].name; i++)
		if (parser->given[i] && !strchr(command->option_keys, options[i].key))
			argp_error(state, "--%s does not apply to %s", options[i].name, command->name);
}

static error_t parse_option(int key, char *argument, struct argp_state *state)
{
	struct parser *parser = state->input;
	struct request *request = &parser->request;

	for (size_t i = 0; options[i].name; i++)
		parser->given[i] |= options[i].key == key;
	switch (key) {
	case 'w':
		request->writable = true;
		break;
	case 'o':
		request->offset = parse_size(state, "offset", argument);
		break;
	case 'l':
		request->length = parse_size(state, "length", argument);
		request->has_length = true;
		break;
	case 't':
		request->timeout_seconds = parse_seconds(state, argument);
		break;
	case 'O':
		request->options = argument;
		break;
	case 'q':
		request->quiet = true;
		break;
	case ARGP_KEY_ARG:
		take_argument(state, parser, argument);
		break;
	case ARGP_KEY_NO_ARGS:
		argp_usage(state);
		break;
	case ARGP_KEY_END:
		finish_request(state, parser);
		break;
	default:
		return ARGP_ERR_UNKNOWN;
	}
	return 0;
}

static void print_version(FILE *stream, struct argp_state *)
{
	fprintf(stream, "p2prma %s\n", p2prma_version());
}

int main(int argc, char **argv)
{
	const struct argp argp = {.options = options, .parser = parse_option, .args_doc = usage, .doc = help};
	struct parser parser = {.request.timeout_seconds = DEFAULT_TIMEOUT_SECONDS};

	prepare_standard_streams();
	argp_program_version_hook = print_version;
	argp_err_exit_status = EXIT_USAGE;
	if (argp_parse(&argp, argc, argv, 0, nullptr, &parser))
		errx(EXIT_FAILURE, "can't read the command line");
	signal(SIGXFSZ, SIG_IGN); /* so that a write past ulimit -f is an ordinary failure */
	parser.command->run(&parser.request);
	if (fflush(stdout) == EOF || ferror(stdout))
		err(EXIT_FAILURE, "standard output");
	return EXIT_SUCCESS;
}
