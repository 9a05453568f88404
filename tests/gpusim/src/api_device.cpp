// Driver API: start-up, errors, the device and its contexts.
#include <cstdio>

#include "driver.h"
#include "installation.h"

using namespace gpusim;

namespace {

void check_device(CUdevice ordinal) {
  if (ordinal < 0 || ordinal >= driver().devices)
    fail(CUDA_ERROR_INVALID_DEVICE, "there is no device ", ordinal);
}

int attribute_value(CUdevice_attribute attribute) {
  switch (attribute) {
#define ATTRIBUTE(name, value) \
  case CU_DEVICE_ATTRIBUTE_##name: return value
    ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR, architecture() / 10);
    ATTRIBUTE(COMPUTE_CAPABILITY_MINOR, architecture() % 10);
    ATTRIBUTE(MULTIPROCESSOR_COUNT, device::kMultiprocessors);
    ATTRIBUTE(WARP_SIZE, kLanes);
    ATTRIBUTE(MAX_THREADS_PER_BLOCK, device::kMaxThreadsPerBlock);
    ATTRIBUTE(MAX_BLOCK_DIM_X, device::kMaxBlock[0]);
    ATTRIBUTE(MAX_BLOCK_DIM_Y, device::kMaxBlock[1]);
    ATTRIBUTE(MAX_BLOCK_DIM_Z, device::kMaxBlock[2]);
    ATTRIBUTE(MAX_GRID_DIM_X, device::kMaxGrid[0]);
    ATTRIBUTE(MAX_GRID_DIM_Y, device::kMaxGrid[1]);
    ATTRIBUTE(MAX_GRID_DIM_Z, device::kMaxGrid[2]);
    ATTRIBUTE(MAX_REGISTERS_PER_BLOCK, device::kRegistersPerBlock);
    ATTRIBUTE(MAX_REGISTERS_PER_MULTIPROCESSOR, device::kRegistersPerBlock);
    ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK, device::kSharedBytes);
    ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, most_shared_bytes());
    ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, most_shared_bytes() + (architecture() >= 80) * 1024);
    ATTRIBUTE(RESERVED_SHARED_MEMORY_PER_BLOCK, (architecture() >= 80) * 1024);
    ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR, 2048);
    ATTRIBUTE(MAX_BLOCKS_PER_MULTIPROCESSOR, 32);
    ATTRIBUTE(TOTAL_CONSTANT_MEMORY, 65536);
    ATTRIBUTE(L2_CACHE_SIZE, 50 << 20);
    ATTRIBUTE(MAX_PITCH, INT32_MAX);
    ATTRIBUTE(TEXTURE_ALIGNMENT, 512);
    ATTRIBUTE(UNIFIED_ADDRESSING, 1);
    ATTRIBUTE(CAN_MAP_HOST_MEMORY, 1);
    ATTRIBUTE(CONCURRENT_KERNELS, 1);
    ATTRIBUTE(GPU_OVERLAP, 1);
    ATTRIBUTE(ASYNC_ENGINE_COUNT, 3);
#undef ATTRIBUTE
    default:  // a feature that is absent, or a clock rate
      if (attribute <= 0 || attribute >= CU_DEVICE_ATTRIBUTE_MAX)
        fail(CUDA_ERROR_INVALID_VALUE, "no such attribute");
      return 0;
  }
}

// A context's queued work still runs before it goes, so that a fault in that work is reported.
void destroy(CUcontext handle) {
  Context& context = driver().contexts.at(handle, CUDA_ERROR_INVALID_CONTEXT);
  std::optional<Error> late_fault;
  try {
    if (!context.fault) context.streams.synchronize();
  } catch (const Error& error) {
    late_fault = error;
  }
  CUcontext& primary = driver().primaries[context.ordinal];
  driver().contexts.destroy(handle);
  if (handle == primary) primary = nullptr;
  else if (!context_stack().empty() && context_stack().back() == handle) context_stack().pop_back();
  if (late_fault) throw *late_fault;
}

void release(CUcontext handle) {
  if (--driver().contexts.at(handle, CUDA_ERROR_INVALID_CONTEXT).users == 0) destroy(handle);
}

}  // namespace

extern "C" {

// Every function of cuda.h that is not defined in these files ends here.
CUresult gpusimUnsupported(const char* name) {
  return before_init([&] { fail(CUDA_ERROR_NOT_SUPPORTED, "the simulator has no ", name); });
}

CUresult cuInit(unsigned) {
  return before_init([] {
    if (driver().initialised) return;
    most_shared_bytes();  // fails for an architecture that is not simulated
    driver().devices = visible_devices();
    if (driver().devices < 1) fail(CUDA_ERROR_NO_DEVICE, "no simulated device is visible");
    driver().initialised = true;
  });
}

CUresult cuDriverGetVersion(int* version) {
  return before_init([&] { out(version) = driver_version(); });
}

CUresult cuGetErrorString(CUresult code, const char** text) { return *text = error_text(code), CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult code, const char** name) { return *name = error_name(code), CUDA_SUCCESS; }

CUresult cuDeviceGetCount(int* count) {
  return after_init([&] { out(count) = driver().devices; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return after_init([&] {
    check_device(ordinal);
    out(device) = ordinal;
  });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return after_init([&] {
    check_device(device);
    std::snprintf(&out(name), length, "%s", device::kName);
  });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  return after_init([&] {
    check_device(device);
    out(bytes) = driver().memory.total_bytes();
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return after_init([&] {
    check_device(device);
    out(value) = attribute_value(attribute);
  });
}

CUresult cuDeviceComputeCapability(int* major, int* minor, CUdevice device) {
  const CUresult result = cuDeviceGetAttribute(major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  return result ? result : cuDeviceGetAttribute(minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return after_init([&] {
    check_device(device);
    CUcontext& primary = driver().primaries[device];
    if (primary) ++driver().contexts.at(primary).users;
    else driver().contexts.create(&primary, device);
    out(context) = primary;
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return after_init([&] {
    check_device(device);
    release(driver().primaries[device]);
  });
}

#if CUDA_VERSION >= 13000
CUresult cuCtxCreate(CUcontext* context, CUctxCreateParams*, unsigned, CUdevice device) {
#else
CUresult cuCtxCreate(CUcontext* context, unsigned, CUdevice device) {
#endif
  return after_init([&] {
    check_device(device);
    driver().contexts.create(&out(context), device);
    context_stack().push_back(*context);
  });
}

CUresult cuCtxDestroy(CUcontext context) {
  return after_init([&] { destroy(context); });
}

CUresult cuCtxAttach(CUcontext* context, unsigned) {
  return after_init([&] {
    ++current_context().users;
    out(context) = context_stack().back();
  });
}

CUresult cuCtxDetach(CUcontext context) {
  return after_init([&] { release(context); });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return after_init([&] {
    driver().contexts.at(context, CUDA_ERROR_INVALID_CONTEXT);
    context_stack().push_back(context);
  });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return after_init([&] {
    if (context_stack().empty()) fail(CUDA_ERROR_INVALID_CONTEXT, "this thread has no context to pop");
    if (context) *context = context_stack().back();
    context_stack().pop_back();
  });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return after_init([&] {
    if (context) driver().contexts.at(context, CUDA_ERROR_INVALID_CONTEXT);
    if (!context_stack().empty()) context_stack().pop_back();
    if (context) context_stack().push_back(context);
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return after_init([&] { out(context) = context_stack().empty() ? nullptr : context_stack().back(); });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return after_init([&] { out(device) = current_context().ordinal; });
}

CUresult cuCtxSynchronize() {
  return in_context([](Context& context) {
    invalidate(context.streams.captures(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
               "the context was synchronised during a capture");
    ++driver().counters.host_waits;
    context.streams.synchronize();
  });
}

}  // extern "C"
