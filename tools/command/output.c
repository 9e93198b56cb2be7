/* SPDX-License-Identifier: BSD-3-Clause */
/* A file that appears whole or not at all. */
#include "command.h"
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static char target[PATH_MAX], temporary[PATH_MAX + sizeof(".p2prma-XXXXXX")];
static volatile sig_atomic_t has_temporary;

static void discard(void)
{
	if (has_temporary)
		unlink(temporary);
}

static void discard_and_die(int number)
{
	discard();
	signal(number, SIG_DFL);
	raise(number);
}

static bool is_fatal(int number)
{
	static const int harmless[] = {SIGCHLD, SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
	struct sigaction action;

	for (size_t i = 0; i < sizeof(harmless) / sizeof(*harmless); i++)
		if (number == harmless[i])
			return false;
	/* One may be ignored, as under nohup. */
	return sigaction(number, nullptr, &action) == 0 && action.sa_handler == SIG_DFL;
}

/* The length of the target's folder, with its slash. */
static int folder_length(void)
{
	const char *slash = strrchr(target, '/');

	return slash ? (int)(slash + 1 - target) : 0;
}

/* Beside the target, since a rename can't cross file systems. It takes the owner of the old file, if there is one. */
static int open_temporary(mode_t mode, const struct stat *old)
{
	sigset_t all, before;

	snprintf(temporary, sizeof(temporary), "%.*s.p2prma-XXXXXX", folder_length(), target);
	atexit(discard);
	for (int number = 1; number < NSIG; number++)
		if (is_fatal(number))
			signal(number, discard_and_die);

	sigfillset(&all);
	sigprocmask(SIG_BLOCK, &all, &before);
	int fd = mkostemp(temporary, O_CLOEXEC);
	has_temporary = fd >= 0;
	sigprocmask(SIG_SETMASK, &before, nullptr);

	/* Only root may keep another user as the owner. What the old group might do is not for a new one. */
	if (fd >= 0 && old && fchown(fd, old->st_uid, old->st_gid) < 0 && fchown(fd, -1, old->st_gid) < 0)
		mode &= ~S_IRWXG | (mode & S_IRWXO) << 3;
	if (fd < 0 || fchmod(fd, mode) < 0)
		err(EXIT_FAILURE, "can't create a file beside %s", target);
	return fd;
}

/*
 * Sets the target to where the name's links end, though there may be nothing there yet. Returns false for a link such
 * as /dev/fd/3, which stands for an open file and not for a name.
 */
static bool find_target(const char *name)
{
	constexpr int LINKS_MAX = 40;
	struct stat status, proc = {};
	char link[PATH_MAX];
	ssize_t length;

	snprintf(target, sizeof(target), "%s", name);
	stat("/proc/self", &proc);
	for (int links = 0; (length = readlink(target, link, sizeof(link))) > 0; links++) {
		const size_t kept = link[0] == '/' ? 0 : folder_length();

		if (lstat(target, &status) == 0 && status.st_dev == proc.st_dev)
			return false;
		if (links == LINKS_MAX || kept + length >= sizeof(target))
			errx(EXIT_FAILURE, "%s: its links lead too far", name);
		*(char *)mempcpy(target + kept, link, length) = '\0';
	}
	return true;
}

static bool is_standard_output(const struct stat *status)
{
	struct stat output;

	return fstat(STDOUT_FILENO, &output) == 0 && output.st_dev == status->st_dev && output.st_ino == status->st_ino;
}

int output_open(const char *name)
{
	struct stat status;

	if (is_standard_stream(name))
		return STDOUT_FILENO;
	if (stat(name, &status) < 0) {
		if (errno != ENOENT || !*name)
			err(EXIT_FAILURE, "'%s'", name);

		mode_t mask = umask(0);

		umask(mask);
		find_target(name);
		return open_temporary(DEFFILEMODE & ~mask, nullptr);
	}
	if (is_standard_output(&status)) /* /dev/stdout, perhaps appending to a file */
		return STDOUT_FILENO;

	/* Anything but a named file is written in place. For that, opening it shows that it may be replaced. */
	const bool in_place = !S_ISREG(status.st_mode) || !find_target(name);
	int fd = open(name, O_WRONLY | O_CLOEXEC | (in_place ? O_TRUNC : 0));

	if (fd < 0)
		err(EXIT_FAILURE, "%s", name);
	if (in_place)
		return fd;
	close(fd);
	return open_temporary(status.st_mode & ACCESSPERMS, &status);
}

void output_commit(int fd, const char *name)
{
	if (has_temporary && (fsync(fd) < 0 || close(fd) < 0 || rename(temporary, target) < 0))
		err(EXIT_FAILURE, "can't write %s", name);
	has_temporary = false;
}
