/* SPDX-License-Identifier: BSD-3-Clause */
/* A runtime's worker: a thread that computes on the CPUs of the thread that starts it. */
#pragma once

#include <stdint.h>

void worker_start();
void worker_stop();
/* Lets it go on until it has run that many tasks since its start, and returns how many it has run. */
uint64_t worker_allow(uint64_t tasks);
/* What either thread does when it has found nothing to do. */
void nap();
