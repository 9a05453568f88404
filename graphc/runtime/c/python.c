// The way in from Python: the GIL, signals, NumPy's data pointers and the commit. The runtime does not need this file.
// Python's functions are handed over at the start, so that compiling takes none of its headers.
#include <string.h>
#include <time.h>

#include "runtime.h"

#ifdef CLOCK_MONOTONIC_COARSE
#define QUICK_CLOCK CLOCK_MONOTONIC_COARSE
#else
#define QUICK_CLOCK CLOCK_MONOTONIC
#endif

typedef struct Object Object;

// In the order of library.py.
static struct {
  void* (*save_thread)(void);
  void (*restore_thread)(void*);
  int (*check_signals)(void);
  Object* (*list_item)(Object*, i64);
  Object* (*next)(Object*);
  void (*decref)(Object*);
  i64 data_offset, scratch_bytes;
} python;

void graphc_start_python(const void* table) { memcpy(&python, table, sizeof python); }

// A Program that is bound to a call's sizes, as executable.py packs it.
typedef struct {
  const i64 *script, *registers;
  void* const* kernels;
  i64 given, bases, status_bytes;
} Bound;

typedef struct {
  graphc_call call;
  void* thread;  // Python's, while the GIL is released
  i64 next_check;
} PythonCall;

// Ten times a second, lets Python run its signal handlers. If one raises, the exception stays set for the caller.
static bool interrupted(graphc_call* call) {
  PythonCall* const own = (PythonCall*)call;
  struct timespec time;
  clock_gettime(QUICK_CLOCK, &time);
  const i64 now = time.tv_sec * 1000 + time.tv_nsec / 1000000;
  if (now < own->next_check) return false;
  const bool is_first = !own->next_check;
  own->next_check = now + 100;
  if (is_first) return false;
  python.restore_thread(own->thread);
  const bool raised = python.check_signals() < 0;
  own->thread = python.save_thread();
  return raised;
}

static i64 without_gil(i64 (*run)(const i64*, graphc_call*), const i64* script, graphc_call call) {
  call.interrupted = interrupted;
  PythonCall own = {call, python.save_thread(), 0};
  const i64 outcome = run(script, &own.call);
  python.restore_thread(own.thread);
  return outcome;
}

// Asking NumPy for the pointers would take longer than a small function runs.
static char* data_of(Object* arrays, i64 number) { return *(char**)((char*)python.list_item(arrays, number) + python.data_offset); }

// `arrays` has one for each base that is given. In place of the status words' it has the workspace: this thread's
// scratch, those words, and then the call's tables.
// A run that comes to its end uses up the iterator `commit`, so no bytecode runs between that and an update in place.
i64 graphc_python_run_cpu(const Bound* bound, Object* arrays, Object* commit) {
  char* const scratch = data_of(arrays, 1);
  i64* const bases = (i64*)(scratch + python.scratch_bytes + bound->status_bytes);
  for (i64 i = 0; i < bound->given; ++i) bases[i] = (i64)data_of(arrays, i);
  bases[1] = (i64)memset(scratch + python.scratch_bytes, 0, bound->status_bytes);
  const graphc_call call = {bound->registers, bound->kernels, bases, bases + bound->bases, scratch};
  const i64 outcome = without_gil(graphc_run_cpu, bound->script, call);
  for (Object* item; outcome == GRAPHC_DONE && (item = python.next(commit));) python.decref(item);
  return outcome;
}

// `tables` begins with the bases that are given.
i64 graphc_python_queue_cuda(const Bound* bound, i64* tables, void* stream, void* external) {
  const graphc_call call = {bound->registers, bound->kernels, tables, tables + bound->bases, stream, external};
  return without_gil(graphc_queue_cuda, bound->script, call);
}

i64 graphc_python_queue_opencl(const Bound* bound, i64* tables, void* context) {
  const graphc_call call = {bound->registers, bound->kernels, tables, tables + bound->bases, context};
  return without_gil(graphc_queue_opencl, bound->script, call);
}
