// Queueing a script on an OpenCL queue. Nothing waits for the device, except a loop that can stop early and the clock.
// OpenCL 1.2 has no addresses. So here one is a buffer's number, in the bits from OFFSET_BITS up, plus an offset.
#include <stddef.h>

#include "script.h"

enum { OFFSET_BITS = 44, MAP_READ = 1, MAP_WRITE = 2 };

typedef struct { void *queue, *buffers[]; } Context;

// In the order of opencl/launcher.py.
static struct {
  int (*set_argument)(void* kernel, unsigned number, size_t bytes, const void* value);
  int (*enqueue)(void* queue, void* kernel, unsigned axes, const size_t* offset, const size_t* global, const size_t* local,
                 unsigned waits, void* events, void* event);
  void* (*map)(void* queue, void* buffer, unsigned blocks, unsigned long long flags, size_t offset, size_t bytes,
               unsigned waits, void* events, void* event, int* error);
  int (*unmap)(void* queue, void* buffer, void* mapped, unsigned waits, void* events, void* event);
} opencl;

void graphc_start_opencl(void* const* functions) {
  opencl.set_argument = functions[0], opencl.enqueue = functions[1], opencl.map = functions[2], opencl.unmap = functions[3];
}

static i64 opencl_outcome(i64 error) { return error ? GRAPHC_DRIVER_FAILED | -error << GRAPHC_DETAIL : GRAPHC_DONE; }

static void* buffer_at(i64 address, const graphc_call* call, i64* offset) {
  *offset = address & (((i64)1 << OFFSET_BITS) - 1);
  return ((Context*)call->context)->buffers[address >> OFFSET_BITS];
}

// A kernel cannot read a clock. So the host waits for the device, and runs the CPU's.
static i64 opencl_tick(graphc_call* call) {
  i64 offset;
  int error;
  void *const queue = ((Context*)call->context)->queue, *const buffer = buffer_at(call->arguments[0], call, &offset);
  void* const totals = opencl.map(queue, buffer, true, MAP_READ | MAP_WRITE, offset, 8 * (call->arguments[2] + 1), 0, 0, 0, &error);
  if (error) return opencl_outcome(error);
  call->arguments[0] = (i64)totals;
  graphc_tick(call->arguments, 0, 1, 0);
  return opencl_outcome(opencl.unmap(queue, buffer, totals, 0, 0, 0));
}

static i64 opencl_launch(const Launch* launch, graphc_call* call) {
  const i64* const value = call->registers;
  void* const kernel = call->kernels[launch->kernel];
  if (value[launch->tasks] == 0) return GRAPHC_DONE;
  if (!kernel) return opencl_tick(call);
  int error = 0;
  for (i64 i = 0, number = 0; i < launch->count && !error; ++i) {
    i64 word = call->arguments[i];
    if (launch->arguments[i].base >= 0) {
      void* const buffer = buffer_at(word, call, &word);
      error = opencl.set_argument(kernel, number++, sizeof buffer, &buffer);
    }
    if (!error) error = opencl.set_argument(kernel, number++, sizeof word, &word);
  }
  const size_t local[] = {value[launch->block[0]], value[launch->block[1]]}, global[] = {value[launch->tasks] * local[0], local[1]};
  return opencl_outcome(error ? error : opencl.enqueue(((Context*)call->context)->queue, kernel, 2, 0, global, local, 0, 0, 0));
}

static i64 opencl_read_flag(i64 address, const graphc_call* call, bool* flag) {
  i64 offset;
  int error;
  void *const queue = ((Context*)call->context)->queue, *const buffer = buffer_at(address, call, &offset);
  bool* const mapped = opencl.map(queue, buffer, true, MAP_READ, offset, 1, 0, 0, 0, &error);
  if (error) return opencl_outcome(error);
  *flag = *mapped;
  return opencl_outcome(opencl.unmap(queue, buffer, mapped, 0, 0, 0));
}

i64 graphc_queue_opencl(const i64* script, graphc_call* call) {
  static const Device device = {opencl_launch, opencl_read_flag, 0};
  return walk(script, call, &device);
}
