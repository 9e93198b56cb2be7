/* SPDX-License-Identifier: BSD-3-Clause */
/* unload PLUGIN COMMAND: exposes some text through a plug-in, unloads that, and has "p2prma get" print the text. */
#include <dlfcn.h>
#include <err.h>
#include <p2prma.h>
#include <spawn.h>
#include <sys/wait.h>

#define CALL(function, ...) ((typeof(function) *)dlsym(plugin, #function))(__VA_ARGS__)

int main(int argc, char **argv)
{
	static char message[] = "the context still serves", text[P2PRMA_HANDLE_TEXT_SIZE];
	void *plugin = argc == 3 ? dlopen(argv[1], RTLD_NOW) : nullptr;
	p2prma_context *context;
	p2prma_region *region;
	p2prma_handle handle;
	pid_t getter;
	int status;

	if (!plugin)
		errx(2, "can't load the plug-in: %s", dlerror());
	/* On tcp, only the context's thread can answer. */
	if (CALL(p2prma_context_open, "paths=tcp interface=lo", &context) < 0 ||
	    CALL(p2prma_region_register, context, message, sizeof(message) - 1, P2PRMA_READ, &region) < 0 ||
	    CALL(p2prma_region_export, region, &handle) < 0 ||
	    CALL(p2prma_handle_format, &handle, text, sizeof(text)) < 0)
		errx(2, "%s", CALL(p2prma_last_error));
	dlclose(plugin);
	if (posix_spawn(&getter, argv[2], nullptr, nullptr, (char *[]){argv[2], "get", text, nullptr},
			(char *[]){nullptr}) ||
	    waitpid(getter, &status, 0) < 0)
		errx(2, "can't run %s", argv[2]);
	return status != 0;
}
