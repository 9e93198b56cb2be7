/* SPDX-License-Identifier: BSD-3-Clause */
#include "base/descriptor.h"

#include "base/error.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool *owned;
static size_t capacity;
static unsigned occupiers;
static bool placeholder[STDERR_FILENO + 1];

/* Reading or writing an O_PATH descriptor fails just as if it were still closed. */
void stdio_occupy()
{
	defer_cancellation();
	int saved = errno;
	pthread_mutex_lock(&lock);
	occupiers++;
	for (int standard = 0; standard <= STDERR_FILENO; standard++) {
		int fd = fcntl(standard, F_GETFD) < 0 ? open("/", O_PATH | O_CLOEXEC) : -1;
		if (fd > STDERR_FILENO)
			close(fd);
		else if (fd >= 0)
			placeholder[fd] = true;
	}
	pthread_mutex_unlock(&lock);
	errno = saved;
}

static void close_placeholders()
{
	for (int fd = 0; fd <= STDERR_FILENO; fd++) {
		/* The program may have put a file of its own there meanwhile. */
		if (placeholder[fd] && fcntl(fd, F_GETFL) == O_PATH)
			close(fd);
		placeholder[fd] = false;
	}
}

void stdio_vacate(char *)
{
	defer_cancellation();
	int saved = errno;
	pthread_mutex_lock(&lock);
	if (!--occupiers)
		close_placeholders();
	pthread_mutex_unlock(&lock);
	errno = saved;
}

int descriptor_note(int fd)
{
	if (fd >= 0 && fd <= STDERR_FILENO) { /* Another thread closed it during the call. */
		int low = fd;
		fd = fcntl(low, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
		close(low);
	}
	if (fd < 0)
		return fd;
	pthread_mutex_lock(&lock);
	if ((size_t)fd >= capacity) {
		size_t wanted = 2 * (size_t)fd + 64;
		bool *grown = realloc(owned, wanted);
		if (grown) {
			memset(grown + capacity, 0, wanted - capacity);
			owned = grown;
			capacity = wanted;
		}
	}
	/* One that can't be noted still works, and is closed by a child's exec or exit. */
	if ((size_t)fd < capacity)
		owned[fd] = true;
	pthread_mutex_unlock(&lock);
	return fd;
}

void descriptor_disown(int fd)
{
	pthread_mutex_lock(&lock);
	if (fd >= 0 && (size_t)fd < capacity)
		owned[fd] = false;
	pthread_mutex_unlock(&lock);
}

void descriptor_close(int fd)
{
	if (fd < 0)
		return;
	defer_cancellation();
	descriptor_disown(fd);
	close(fd);
}

bool descriptors_to_spare(unsigned count)
{
	if (!count)
		return true;
	int fd = descriptor_own(eventfd(0, EFD_CLOEXEC));
	if (fd < 0)
		return false;
	bool enough = descriptors_to_spare(count - 1);
	descriptor_close(fd);
	return enough;
}

void descriptors_before_fork()
{
	pthread_mutex_lock(&lock);
}

void descriptors_after_fork(bool in_child)
{
	for (size_t fd = 0; in_child && fd < capacity; fd++) {
		if (owned[fd])
			close((int)fd);
		owned[fd] = false;
	}
	if (in_child) {
		occupiers = 0;
		close_placeholders();
	}
	pthread_mutex_unlock(&lock);
}

[[gnu::destructor]] static void descriptors_forget()
{
	pthread_mutex_lock(&lock);
	free(owned);
	owned = nullptr;
	capacity = 0;
	pthread_mutex_unlock(&lock);
}
