// The profiler's clock on a GPU; plan/clock.py says what it does. It is a module of its own, launched with one thread.
extern "C" __global__ void graphc_tick(long long* totals, long long step, long long steps) {
  long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  if (step < steps) totals[step] += now - totals[steps];
  else for (long long n = 0; n < steps; ++n) totals[n] = 0;
  totals[steps] = now;
}
