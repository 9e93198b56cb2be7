/* SPDX-License-Identifier: BSD-3-Clause */
/* Takes the place of the RDMA path in a build without rdma-core. */
#include "path/path.h"

static int verbs_open(struct host *, struct path **)
{
	return fault(ENODEV, "this build has no RDMA support; build it with libibverbs and librdmacm");
}

const struct path_ops verbs_ops = {.id = PATH_VERBS, .open = verbs_open};
