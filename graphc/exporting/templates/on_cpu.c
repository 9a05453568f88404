// The CPU as library.c sees it. Its memory is the caller's, so arguments are read where they lie.
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

enum { SHARES_MEMORY = true };
typedef struct { void* const* kernels; } Module;
typedef struct { void* scratch; const Module* modules; } Processor;

static void start_pool(void) {
  cpu_set_t allowed;
  graphc_start_cpu(SCRATCH_BYTES);
  graphc_use_threads(sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&allowed));
}

static void start_pool_once(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start_pool);
}

static Status allocate(i64 bytes, i64* address) {
  void* block;
  if (posix_memalign(&block, ALIGNMENT, bytes)) return fail(NO_MEMORY, "%lld bytes of memory are not to be had", bytes);
  *address = (i64)block;
  return OK;
}

static void release(i64 address) { free((void*)address); }

static Status upload(i64 to, const void* from, i64 bytes) { return memcpy((void*)to, from, bytes), OK; }
static Status download(void* to, i64 from, i64 bytes) { return memcpy(to, (void*)from, bytes), OK; }
static Status clear(i64 address, i64 bytes) { return memset((void*)address, 0, bytes), OK; }

static Status open_processor(Processor* processor, const Module* modules, int count) {
  start_pool_once();
  i64 scratch = 0;
  const Status status = allocate(SCRATCH_BYTES, &scratch);
  *processor = (Processor){(void*)scratch, modules};
  return status;
}

static void close_processor(Processor* processor) { free(processor->scratch); }
static Status enter(Processor* processor) { return OK; }
static void leave(void) {}

// A failed check is not an error here. It leaves its status word set.
static Status execute(Processor* processor, int module, const i64* script, graphc_call call) {
  call.kernels = processor->modules[module].kernels, call.context = processor->scratch;
  graphc_run_cpu(script, &call);
  return OK;
}
