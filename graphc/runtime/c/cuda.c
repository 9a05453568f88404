// Queueing a script on a CUDA stream. Nothing waits for the GPU, except a loop that can stop early.
#include <stddef.h>

#include "script.h"

enum { MOST_BLOCKS = 0x7fffffff };

static struct {
  int (*launch_kernel)(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                       unsigned block_z, unsigned shared_bytes, void* stream, void** parameters, void** extra);
  int (*copy_to_host)(void* to, i64 from, size_t bytes);
} driver;

void graphc_start_cuda(void* launch_kernel, void* copy_to_host) {
  driver.launch_kernel = launch_kernel, driver.copy_to_host = copy_to_host;
}

static i64 outcome_of(i64 error) { return error ? GRAPHC_DRIVER_FAILED | error << GRAPHC_DETAIL : GRAPHC_DONE; }

static i64 cuda_launch(const Launch* launch, graphc_call* call) {
  const i64* const value = call->registers;
  if (value[launch->tasks] == 0) return GRAPHC_DONE;
  if (value[launch->tasks] > MOST_BLOCKS) return GRAPHC_GRID_TOO_LARGE | launch->kernel << GRAPHC_DETAIL;
  // CUDA's hosts are little-endian, so a word serves a 32-bit parameter too.
  void** const parameters = (void**)(call->arguments + launch->count);
  for (i64 i = 0; i < launch->count; ++i) parameters[i] = call->arguments + i;
  return outcome_of(driver.launch_kernel(call->kernels[launch->kernel], value[launch->tasks], 1, 1, value[launch->block[0]],
                                         value[launch->block[1]], 1, value[launch->shared_bytes], call->context, parameters, 0));
}

static i64 cuda_read_flag(i64 address, const graphc_call* call, bool* flag) { return outcome_of(driver.copy_to_host(flag, address, 1)); }

i64 graphc_queue_cuda(const i64* script, graphc_call* call) {
  static const Device cuda = {cuda_launch, cuda_read_flag, 0};
  return walk(script, call, &cuda);
}
