// The profiler's clock on the CPU; plan/clock.py says what it does. It is a kernel that every module can launch.
#include <time.h>

#include "runtime.h"

void graphc_tick(const i64* arg, i64 task, i64 tasks, void* scratch) {
  i64* const totals = (i64*)arg[0];
  const i64 step = arg[1], steps = arg[2];
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  const i64 now = time.tv_sec * 1000000000ll + time.tv_nsec;
  if (step < steps) totals[step] += now - totals[steps];
  else for (i64 n = 0; n < steps; ++n) totals[n] = 0;
  totals[steps] = now;
}
