/* A libcuda.so.1 whose launches, copies, fills and waits do nothing. It is linked to the simulator's library,
   where the dynamic linker finds every other call: contexts, memory, modules, captures and so on.
   The parameters are left out where they are not read, which C's calling conventions allow. */

#include <stddef.h>
#include <string.h>

/* What the host has asked for. Kernels count when they are launched or captured, and not when replayed. */
long stub_kernels, stub_graphs, stub_copies, stub_waits;

#define SKIP(name, counter) \
  int name(void) { return counter++, 0; }

SKIP(cuLaunchKernel, stub_kernels)
SKIP(cuLaunchKernelEx, stub_kernels)
SKIP(cuGraphLaunch, stub_graphs)

SKIP(cuMemcpyHtoD_v2, stub_copies)
SKIP(cuMemcpyHtoDAsync_v2, stub_copies)
SKIP(cuMemcpyDtoD_v2, stub_copies)
SKIP(cuMemcpyDtoDAsync_v2, stub_copies)
SKIP(cuMemcpy2D_v2, stub_copies)
SKIP(cuMemcpy2DAsync_v2, stub_copies)
SKIP(cuMemsetD8_v2, stub_copies)
SKIP(cuMemsetD8Async, stub_copies)
SKIP(cuMemsetD16_v2, stub_copies)
SKIP(cuMemsetD16Async, stub_copies)
SKIP(cuMemsetD32_v2, stub_copies)
SKIP(cuMemsetD32Async, stub_copies)

SKIP(cuCtxSynchronize, stub_waits)
SKIP(cuStreamSynchronize, stub_waits)
SKIP(cuEventSynchronize, stub_waits)

/* The host reads zeros, since the simulator's poison would look like a kernel's report of a failed check. */
int cuMemcpyDtoH_v2(void *host, unsigned long long device, size_t bytes) {
  memset(host, 0, bytes);
  return stub_copies++, 0;
}

int cuMemcpyDtoHAsync_v2(void *host, unsigned long long device, size_t bytes, void *stream) {
  return cuMemcpyDtoH_v2(host, device, bytes);
}
