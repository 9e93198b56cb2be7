/* SPDX-License-Identifier: BSD-3-Clause */
#include "base/wire.h"

#include "base/error.h"

int refusal_fault(enum refusal refusal)
{
	static const struct {
		int code;
		const char *message;
	} meanings[REFUSAL_COUNT] = {
		[REFUSED_STALE] = {ESTALE, "the region was released by its owner; a new region needs a new handle"},
		[REFUSED_RANGE] = {ERANGE, "the range is outside the owner's region, whatever the handle says"},
		[REFUSED_RIGHTS] = {EACCES, "the owner's region lacks the right, whatever the handle says"},
		[REFUSED_READ_ONLY] = {EACCES, "the owner registered read-only memory with P2PRMA_WRITE"},
		[REFUSED_ALIGNMENT] = {EINVAL, "the atomic's elements are misaligned in the owner's memory"},
		[REFUSED_CANCELED] = {ECANCELED, "the signal or notice was cancelled, because an earlier operation to "
						 "that owner failed; a flush or poll reports that failure"},
		[REFUSED_MEMORY] = {ENOMEM, "the owner is out of memory"},
		[REFUSED_GPU] = {EIO, "the owner's GPU failed to copy; the owner's log says why"},
	};
	return fault(meanings[refusal].code, "%s", meanings[refusal].message);
}
