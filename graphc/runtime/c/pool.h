// The CPU's threads.
#ifndef GRAPHC_POOL_H
#define GRAPHC_POOL_H
#include "runtime.h"

typedef void Kernel(const i64* arg, i64 task, i64 tasks, void* scratch);

// Returns when all the tasks are done. `scratch` is for those that the calling thread takes.
void graphc_spread(Kernel* kernel, const i64* arg, i64 tasks, void* scratch);
#endif
