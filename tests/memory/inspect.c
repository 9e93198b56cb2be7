/* SPDX-License-Identifier: BSD-3-Clause */
#include "inspect.h"

#include <fcntl.h>
#include <malloc.h>
#include <sys/resource.h>
#include <sys/stat.h>

unsigned char *map_anonymous(size_t size)
{
	void *pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	check(pages != MAP_FAILED);
	return pages;
}

size_t resident_pages(void *pages, size_t size)
{
	unsigned char *flags = scratch(size / PAGE);
	size_t count = 0;

	check_ok(mincore(pages, size, flags));
	for (size_t i = 0; i < size / PAGE; i++)
		count += flags[i] & 1;
	return count;
}

size_t count_lines(const char *name, const char *containing)
{
	FILE *file = fopen(name, "re");
	char line[1024];
	size_t count = 0;

	check(file);
	while (fgets(line, sizeof(line), file))
		count += strstr(line, containing) != nullptr;
	fclose(file);
	return count;
}

/* Leaves that mapping's "VmFlags:" in `line`, and returns its end. */
static uintptr_t find_mapping(const void *address, char line[static 1024])
{
	FILE *smaps = fopen("/proc/self/smaps", "re");
	uintptr_t end = 0;
	char *rest;

	check(smaps);
	while (end <= (uintptr_t)address || strncmp(line, "VmFlags:", 8)) {
		check(fgets(line, 1024, smaps));
		uintptr_t start = strtoull(line, &rest, 16);
		if (*rest == '-' && start <= (uintptr_t)address)
			end = strtoull(rest + 1, nullptr, 16);
	}
	fclose(smaps);
	return end;
}

uintptr_t mapping_end(const void *address)
{
	return find_mapping(address, (char[1024]){});
}

bool has_flag(const void *address, const char *flag)
{
	char line[1024];

	find_mapping(address, line);
	return strstr(line, flag);
}

int open_store(pid_t pid)
{
	for (int fd = 0; fd < 256; fd++) {
		char name[64], target[64] = "";

		snprintf(name, sizeof(name), "/proc/%d/fd/%d", pid, fd);
		if (readlink(name, target, sizeof(target) - 1) > 0 && !strcmp(target, "/memfd:p2prma (deleted)"))
			return open(name, O_RDWR | O_CLOEXEC);
	}
	fail("process %d has no store", pid);
}

size_t store_resident(int store)
{
	struct stat status;

	check_ok(fstat(store, &status));
	return (size_t)status.st_blocks * S_BLKSIZE;
}

void await_store_resident(int store, size_t at_most)
{
	for (int64_t deadline = now_ms() + PATIENCE_MS; store_resident(store) > at_most && now_ms() < deadline;)
		usleep(20000);
	check_le(store_resident(store), at_most);
}

void set_limit(int resource, size_t most)
{
	struct rlimit limit;

	check_ok(getrlimit(resource, &limit));
	limit.rlim_cur = most;
	check_ok(setrlimit(resource, &limit));
}

bool malloc_grants(size_t size)
{
	mallopt(M_PERTURB, 0); /* Meson turns that on, and malloc would then fill gigabytes. */
	void *volatile block = malloc(size);
	bool granted = block;

	free(block);
	return granted;
}
