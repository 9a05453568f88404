// graphc's runtime: it binds a Program to a call's sizes, and runs its script on the CPU or queues it on a GPU.
// It allocates nothing for a call, and knows nothing of Python. backends/encoding.py writes the tables that it reads.
#ifndef GRAPHC_RUNTIME_H
#define GRAPHC_RUNTIME_H
#include <stdbool.h>

typedef long long i64;

// `registers` holds `sizes` free sizes, and has room for a result from each instruction (graph/tape.py).
// False if the sizes are of another family, or are no valid shapes at all.
bool graphc_bind(const i64* instructions, i64 count, i64* registers, i64 sizes);

// How a run ends. The bits from GRAPHC_DETAIL up hold a failed check's number, or the driver's error code.
enum { GRAPHC_DONE, GRAPHC_INTERRUPTED, GRAPHC_CHECK_FAILED, GRAPHC_DRIVER_FAILED, GRAPHC_GRID_TOO_LARGE, GRAPHC_EXTERNAL_FAILED };
enum { GRAPHC_DETAIL = 8 };

typedef struct graphc_call {
  const i64* registers;
  void* const* kernels;
  i64* bases;      // the arena, the status words, the prepared weights, each input, each output; then room for cursors
  i64* arguments;  // room for two words for each of the script's
  void* context;   // on the CPU, this thread's scratch; on CUDA, the stream
  bool (*external)(i64 number, const i64* arguments, void* context);  // a library's routine; says whether it worked
  bool (*interrupted)(struct graphc_call*);                           // asked between a loop's steps
} graphc_call;

// Once, and then before the first run of each process, forked or not.
void graphc_start_cpu(int scratch_bytes);
void graphc_use_threads(int threads);
i64 graphc_run_cpu(const i64* script, graphc_call* call);

// The driver's cuLaunchKernel and cuMemcpyDtoH. The context must be current when a script is queued.
void graphc_start_cuda(void* launch_kernel, void* copy_to_host);
i64 graphc_queue_cuda(const i64* script, graphc_call* call);

// Four of the driver's functions; opencl.c says which, and what a call's context and addresses are.
void graphc_start_opencl(void* const* functions);
i64 graphc_queue_opencl(const i64* script, graphc_call* call);

// The profiler's clock, as a kernel for the CPU.
void graphc_tick(const i64* arg, i64 task, i64 tasks, void* scratch);
#endif
