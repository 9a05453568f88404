// Runs a plan's launches in order, each spread over a small pool of threads.
// libgomp would do this too, but it hangs in a forked child. No result depends on which thread ran a task.
// The caller's stack may be small, so all that is large, or grows with the plan, is in its workspace (workspace.py).
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>

#ifdef CLOCK_MONOTONIC_COARSE
#define QUICK_CLOCK CLOCK_MONOTONIC_COARSE
#else
#define QUICK_CLOCK CLOCK_MONOTONIC
#endif

typedef long long i64;
typedef void Kernel(const i64* arg, i64 task, i64 tasks, void* scratch);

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
  pthread_sigmask(SIG_SETMASK, &all, &before);  // signals are for Python's threads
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

static void launch(Kernel* kernel, const i64* arg, i64 tasks, void* scratch) {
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

// Before the first launch of a process, forked or not.
void graphc_use_threads(int threads) { pool.wanted = threads < MOST_THREADS ? threads : MOST_THREADS; }

static struct {
  void* (*leave)(void);  // PyEval_SaveThread
  void (*enter)(void*);  // PyEval_RestoreThread
  int (*check_signals)(void);
} python;

void graphc_start(void* leave, void* enter, void* check_signals, int scratch_size) {
  python.leave = leave, python.enter = enter, python.check_signals = check_signals;
  scratch_bytes = scratch_size;
  pthread_atfork(0, 0, forget_workers);
}

typedef struct {
  void* scratch;
  i64 *bases, *arg;  // `arg` is for the launch that is running
  void* thread;  // Python's, while the GIL is released
  i64 next_check;
} Call;

// Ten times a second, lets Python run its signal handlers. If one raises, the exception stays set for the caller.
static bool interrupted(Call* call) {
  struct timespec time;
  clock_gettime(QUICK_CLOCK, &time);
  const i64 now = time.tv_sec * 1000 + time.tv_nsec / 1000000;
  if (now < call->next_check) return false;
  const bool is_first = !call->next_check;
  call->next_check = now + 100;
  if (is_first) return false;
  python.enter(call->thread);
  const bool raised = python.check_signals() < 0;
  call->thread = python.leave();
  return raised;
}

// A script is a run of these records, and then the word END.
// CHECK and an address end the run if the status word there is set.
enum { END, REPEAT, CHECK, BANDED };
typedef struct { i64 base, offset; } Address;  // with a negative base, just a number
typedef struct { Kernel* kernel; i64 tasks, count; Address arguments[]; } Launch;
typedef struct { i64 base; Address buffer; i64 start, stride, shift, period; } Cursor;
typedef struct { i64 kind, steps, count, body_words, may_be_left; Address stop; Cursor cursors[]; } Repeat;  // then its body
typedef struct { i64 kind, tasks, body_words, body[]; } Banded;

static i64 resolve(Address address, const i64* bases) { return (address.base < 0 ? 0 : bases[address.base]) + address.offset; }

// Fills `arg`, and returns the next record.
static const i64* arguments(const Launch* launch, const i64* bases, i64* arg) {
  for (i64 i = 0; i < launch->count; ++i) arg[i] = resolve(launch->arguments[i], bases);
  return (const i64*)(launch->arguments + launch->count);
}

// A kernel that runs several. Its arguments are each one's address, count of arguments and arguments, then END.
static void band(const i64* arg, i64 task, i64 tasks, void* scratch) {
  for (; *arg != END; arg += 2 + arg[1]) ((Kernel*)arg[0])(arg + 2, task, tasks, scratch);
}

static void band_arguments(const i64* script, const i64* bases, i64* arg) {
  for (; *script != END; arg += 2 + arg[1]) {
    const Launch* const next = (const Launch*)script;
    arg[0] = (i64)next->kernel, arg[1] = next->count;
    script = arguments(next, bases, arg + 2);
  }
  *arg = END;
}

// Whether it came to the end.
static bool run(const i64* script, Call* call) {
  i64* const bases = call->bases;
  while (*script != END) {
    if (*script == CHECK) {
      if (*(const int*)resolve(*(const Address*)(script + 1), bases)) return false;
      script += 3;
    } else if (*script == BANDED) {
      const Banded* const banded = (const Banded*)script;
      band_arguments(banded->body, bases, call->arg);
      launch(band, call->arg, banded->tasks, call->scratch);
      script = banded->body + banded->body_words;
    } else if (*script == REPEAT) {
      const Repeat* const loop = (const Repeat*)script;
      const i64* const body = (const i64*)(loop->cursors + loop->count);
      const volatile char* const stop = (const char*)resolve(loop->stop, bases);
      for (i64 t = 0; t < loop->steps && !(stop && *stop); ++t) {
        for (const Cursor* c = loop->cursors; c < loop->cursors + loop->count; ++c)
          bases[c->base] = resolve(c->buffer, bases) + c->start + (t + c->shift > 0 ? (t + c->shift) % c->period : 0) * c->stride;
        if (!run(body, call) || (loop->may_be_left && interrupted(call))) return false;
      }
      script = body + loop->body_words;
    } else {
      const Launch* const next = (const Launch*)script;
      script = arguments(next, bases, call->arg);
      launch(next->kernel, call->arg, next->tasks, call->scratch);
    }
  }
  return true;
}

// `program` begins with the number of bases, how many of them come from `arrays`, and where in a NumPy array
// object its data pointer lies. Asking NumPy for the pointers would take longer than a small function runs.
// The workspace is the array after those. It is called with the GIL held.
bool graphc_run(const i64* program, char* const* arrays) {
  char* const workspace = *(char* const*)(arrays[program[1]] + program[2]);
  i64* const bases = (i64*)(workspace + scratch_bytes);
  for (i64 i = 0; i < program[1]; ++i) bases[i] = *(const i64*)(arrays[i] + program[2]);
  Call call = {workspace, bases, bases + program[0], python.leave(), 0};
  const bool finished = run(program + 3, &call);
  python.enter(call.thread);
  return finished;
}
