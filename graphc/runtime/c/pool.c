// A small pool of threads, over which a launch's tasks are spread.
// libgomp would do this too, but it hangs in a forked child. No result depends on which thread ran a task.
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "pool.h"

enum { MOST_THREADS = 256, SPINS_BEFORE_YIELD = 256, YIELDS_BEFORE_SLEEP = 2000, STACK_BYTES = 4 << 20 };

// Each thread has its own run of tasks, so that it tends to read what it wrote in the last launch.
typedef struct {
  _Alignas(64) _Atomic i64 left;
  i64 end;
} Share;

static struct {
  Share share[MOST_THREADS];
  _Alignas(64) _Atomic i64 unfinished;
  _Alignas(64) _Atomic i64 launches;
  _Atomic int sleepers;
  Kernel* kernel;  // these three hold still while any task is unfinished
  const i64* arg;
  i64 tasks;
  _Atomic int threads;  // the caller and the workers started so far
  int wanted;
  pthread_mutex_t owner, sleep;
  pthread_cond_t wake;
} pool = {.threads = 1, .wanted = 1, .owner = PTHREAD_MUTEX_INITIALIZER, .sleep = PTHREAD_MUTEX_INITIALIZER,
          .wake = PTHREAD_COND_INITIALIZER};

static int scratch_bytes;
void* graphc_worker_scratch[MOST_THREADS];  // exported so that tests can poison it

static void relax(int spins) {
  if (spins >= SPINS_BEFORE_YIELD) sched_yield();  // the thread that we wait for may need this core
#if defined(__x86_64__)
  else __builtin_ia32_pause();
#endif
}

// Take tasks from our own share first, then from the others'.
static void work(int self, void* scratch) {
  const int threads = pool.threads;
  i64 done = 0;
  for (int i = 0; i < threads; ++i) {
    Share* const share = &pool.share[(self + i) % threads];
    i64 left = share->left;
    while (left > 0) {
      if (!atomic_compare_exchange_weak(&share->left, &left, left - 1)) continue;
      pool.kernel(pool.arg, share->end - left, pool.tasks, scratch);
      ++done;
      left = share->left;
    }
  }
  if (done) pool.unfinished -= done;
}

static void* worker(void* self) {
  for (i64 seen = 0;;) {
    for (int spins = 0; pool.launches == seen && spins < SPINS_BEFORE_YIELD + YIELDS_BEFORE_SLEEP; ++spins) relax(spins);
    if (pool.launches == seen) {
      pthread_mutex_lock(&pool.sleep);
      ++pool.sleepers;
      while (pool.launches == seen) pthread_cond_wait(&pool.wake, &pool.sleep);
      --pool.sleepers;
      pthread_mutex_unlock(&pool.sleep);
    }
    seen = pool.launches;
    work((int)(i64)self, graphc_worker_scratch[(i64)self]);
  }
  return 0;
}

static void start_workers(void) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);  // signals are for the program's own threads
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_t thread;
  for (; pool.threads < pool.wanted; ++pool.threads) {  // short of memory, the pool is smaller
    void** const scratch = &graphc_worker_scratch[pool.threads];  // a forked child has it already
    if (!*scratch && posix_memalign(scratch, 64, scratch_bytes) != 0) break;
    if (pthread_create(&thread, &attributes, worker, (void*)(i64)pool.threads) != 0) break;
  }
  pool.wanted = pool.threads;
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &before, 0);
}

// A forked child has none of the workers, and its locks may be held by threads that are gone.
static void forget_workers(void) {
  for (int i = 0; i < MOST_THREADS; ++i) pool.share[i].left = 0;
  pool.threads = 1;
  pool.sleepers = 0;
  pthread_mutex_init(&pool.owner, 0);
  pthread_mutex_init(&pool.sleep, 0);
  pthread_cond_init(&pool.wake, 0);
}

void graphc_spread(Kernel* kernel, const i64* arg, i64 tasks, void* scratch) {
  // If another call has the pool, the cores are busy anyway.
  if (tasks < 2 || pool.wanted < 2 || pthread_mutex_trylock(&pool.owner) != 0) {
    for (i64 task = 0; task < tasks; ++task) kernel(arg, task, tasks, scratch);
    return;
  }
  if (pool.threads < pool.wanted) start_workers();
  pool.kernel = kernel, pool.arg = arg, pool.tasks = tasks, pool.unfinished = tasks;
  const int threads = pool.threads;
  for (int i = 0; i < threads; ++i) {
    pool.share[i].end = tasks * (i + 1) / threads;
    pool.share[i].left = pool.share[i].end - tasks * i / threads;
  }
  ++pool.launches;
  if (pool.sleepers > 0) {
    pthread_mutex_lock(&pool.sleep);
    pthread_cond_broadcast(&pool.wake);
    pthread_mutex_unlock(&pool.sleep);
  }
  work(0, scratch);
  for (int spins = 0; pool.unfinished > 0; spins += spins < SPINS_BEFORE_YIELD) relax(spins);
  pthread_mutex_unlock(&pool.owner);
}

void graphc_use_threads(int threads) { pool.wanted = threads < MOST_THREADS ? threads : MOST_THREADS; }

void graphc_start_cpu(int scratch_size) {
  scratch_bytes = scratch_size;
  pthread_atfork(0, 0, forget_workers);
}
