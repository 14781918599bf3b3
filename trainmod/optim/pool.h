#ifndef TRAINMOD_POOL_H
#define TRAINMOD_POOL_H

#include <stddef.h>

enum { MAX_THREADS = 64 };

typedef void (*pool_task)(void *context, size_t index);

/* Calls task(context, i) for each i below count, on up to `threads` threads, the caller's included,
 * which is from 1 to MAX_THREADS. It cannot fail: without workers the caller does everything. */
void pool_run(pool_task task, void *context, size_t count, int threads);

#endif
