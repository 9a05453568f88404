// A GPU as library.c sees it: the first that is visible, with its primary context and the default stream.
// The driver is looked up at run time, so building takes none of CUDA's files.
#include <dlfcn.h>
#include <pthread.h>

enum { SHARES_MEMORY = false, MOST_MODULES = 2 };  // with indices of 32 and of 64 bits
enum { OUT_OF_MEMORY = 2, MOST_DYNAMIC_SHARED_BYTES = 8, PLAIN_SHARED_BYTES = 48 << 10 };
typedef struct { const char* name; int shared_bytes; } Entry;  // with no name, it is never launched
typedef struct { const char* image; int count; const Entry* entries; } Module;
typedef struct {
  int device, count;
  void *context, *handles[MOST_MODULES], **kernels[MOST_MODULES];
  const Module* modules;
} Processor;

#define DRIVER_FUNCTIONS(X) \
  X(cuInit, unsigned) \
  X(cuGetErrorString, int, const char**) \
  X(cuDeviceGet, int*, int) \
  X(cuDevicePrimaryCtxRetain, void**, int) \
  X(cuDevicePrimaryCtxRelease_v2, int) \
  X(cuCtxPushCurrent_v2, void*) \
  X(cuCtxPopCurrent_v2, void**) \
  X(cuModuleLoadData, void**, const void*) \
  X(cuModuleUnload, void*) \
  X(cuModuleGetFunction, void**, void*, const char*) \
  X(cuFuncSetAttribute, void*, int, int) \
  X(cuMemAlloc_v2, i64*, size_t) \
  X(cuMemFree_v2, i64) \
  X(cuMemcpyHtoD_v2, i64, const void*, size_t) \
  X(cuMemcpyDtoH_v2, void*, i64, size_t) \
  X(cuMemsetD8_v2, i64, unsigned char, size_t) \
  X(cuLaunchKernel, void)  // only runtime/cuda.c calls it

#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
static struct { DRIVER_FUNCTIONS(DECLARE) } cu;
static const char* lacking;

static void find_driver(void) {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) lacking = "libcuda.so.1";
#define FIND(name, ...) if (!lacking && !(cu.name = dlsym(library, #name))) lacking = #name;
  DRIVER_FUNCTIONS(FIND)
  graphc_start_cuda((void*)cu.cuLaunchKernel, (void*)cu.cuMemcpyDtoH_v2);
}

static Status checked(const char* function, int error) {
  const char* text = 0;
  if (!error) return OK;
  cu.cuGetErrorString(error, &text);
  return fail(error == OUT_OF_MEMORY ? NO_MEMORY : DEVICE_FAILED, "%s failed with CUDA error %d (%s)", function, error, text ? text : "unknown");
}
#define CALL(name, ...) checked(#name, cu.name(__VA_ARGS__))

static Status allocate(i64 bytes, i64* address) { return CALL(cuMemAlloc_v2, address, bytes); }

static void release(i64 address) {
  if (address) cu.cuMemFree_v2(address);
}

static Status upload(i64 to, const void* from, i64 bytes) { return CALL(cuMemcpyHtoD_v2, to, from, bytes); }
static Status download(void* to, i64 from, i64 bytes) { return CALL(cuMemcpyDtoH_v2, to, from, bytes); }
static Status clear(i64 address, i64 bytes) { return CALL(cuMemsetD8_v2, address, 0, bytes); }
static Status enter(Processor* processor) { return CALL(cuCtxPushCurrent_v2, processor->context); }

static void leave(void) {
  void* context;
  cu.cuCtxPopCurrent_v2(&context);
}

static Status load_modules(Processor* processor, const Module* modules, int count) {
  for (int m = 0; m < count; ++m) {
    TRY(CALL(cuModuleLoadData, &processor->handles[m], modules[m].image));
    processor->count = m + 1;
    void** const kernels = processor->kernels[m] = calloc(modules[m].count + 1, sizeof(void*));
    if (!kernels) return fail(NO_MEMORY, "the host is out of memory");
    for (int k = 0; k < modules[m].count; ++k) {
      const Entry entry = modules[m].entries[k];
      if (entry.name) TRY(CALL(cuModuleGetFunction, &kernels[k], processor->handles[m], entry.name));
      if (entry.shared_bytes > PLAIN_SHARED_BYTES) TRY(CALL(cuFuncSetAttribute, kernels[k], MOST_DYNAMIC_SHARED_BYTES, entry.shared_bytes));
    }
  }
  return OK;
}

static void close_processor(Processor* processor) {
  if (!cu.cuCtxPushCurrent_v2(processor->context)) {
    for (int m = 0; m < processor->count; ++m) cu.cuModuleUnload(processor->handles[m]);
    leave();
  }
  for (int m = 0; m < processor->count; ++m) free(processor->kernels[m]);
  cu.cuDevicePrimaryCtxRelease_v2(processor->device);
}

static Status open_processor(Processor* processor, const Module* modules, int count) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, find_driver);
  if (lacking) return fail(DEVICE_FAILED, "NVIDIA's driver is missing or too old: %s was not found", lacking);
  TRY(CALL(cuInit, 0));
  TRY(CALL(cuDeviceGet, &processor->device, 0));
  TRY(CALL(cuDevicePrimaryCtxRetain, &processor->context, processor->device));
  processor->modules = modules;
  Status status = enter(processor);
  if (status == OK) status = load_modules(processor, modules, count), leave();
  if (status != OK) close_processor(processor);
  return status;
}

// It only queues the work. The next download waits for it, and reports a kernel's fault.
static Status execute(Processor* processor, int module, const i64* script, graphc_call call) {
  call.kernels = processor->kernels[module];
  const i64 outcome = graphc_queue_cuda(script, &call), detail = outcome >> GRAPHC_DETAIL;
  if (outcome - (detail << GRAPHC_DETAIL) == GRAPHC_GRID_TOO_LARGE)
    return fail(BAD_SIZE, "the kernel %s needs more blocks than a GPU takes; split the work into smaller calls",
                processor->modules[module].entries[detail].name);
  return checked("cuLaunchKernel", (int)detail);
}
