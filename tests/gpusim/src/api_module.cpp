// Driver API: modules, functions and launches.
#include <cstdio>
#include <fstream>
#include <iterator>

#include "driver.h"
#include "installation.h"
#include "machine.h"

using namespace gpusim;

namespace {

template <class... Parts>
[[noreturn]] void refuse(const Kernel& kernel, CUresult code, const Parts&... parts) {
  fail(code, "kernel `", kernel.name(), "`: ", parts...);
}

void check_shape(const Kernel& kernel, const char* what, const Dim3& size, const Dim3& limit) {
  for (int axis = 0; axis < 3; ++axis)
    if (size[axis] < 1 || size[axis] > limit[axis])
      refuse(kernel, CUDA_ERROR_INVALID_VALUE, "the ", what, " ", to_text(size),
             " must be between (1, 1, 1) and ", to_text(limit));
}

void check_limits(Kernel& kernel, const Launch& launch) {
  constexpr CUresult kInvalid = CUDA_ERROR_INVALID_VALUE;
  check_shape(kernel, "grid", launch.grid, device::kMaxGrid);
  check_shape(kernel, "block", launch.block, device::kMaxBlock);
  const u64 threads = volume(launch.block);
  const ptx::Function& function = kernel.function;
  if (threads > device::kMaxThreadsPerBlock)
    refuse(kernel, kInvalid, "a block of ", threads, " threads is over the limit of ",
           device::kMaxThreadsPerBlock);
  if (threads > function.max_threads)
    refuse(kernel, kInvalid, "a block of ", threads, " threads is over its __launch_bounds__ of ",
           function.max_threads);
  if (function.required_block && launch.block != *function.required_block)
    refuse(kernel, kInvalid, "the block must be ", to_text(*function.required_block));
  if (threads > kernel.max_threads_per_block())
    refuse(kernel, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, "with ", kernel.registers,
           " registers per thread, a block of ", threads, " threads is over the limit of ",
           kernel.max_threads_per_block());
  if (launch.dynamic_shared_bytes > kernel.max_dynamic_shared_bytes())
    refuse(kernel, kInvalid, launch.dynamic_shared_bytes,
           " bytes of dynamic shared memory are over its limit of ", kernel.max_dynamic_shared_bytes(),
           "; opt in to more with MAX_DYNAMIC_SHARED_SIZE_BYTES");
  if (kernel.parameter_bytes > most_parameter_bytes())
    refuse(kernel, kInvalid, "its ", kernel.parameter_bytes, " bytes of parameters are over the limit of ",
           most_parameter_bytes());
}

std::vector<u8> gather_parameters(const Kernel& kernel, void** pointers, void** extra) {
  if (pointers && extra) refuse(kernel, CUDA_ERROR_INVALID_VALUE, "both kernelParams and extra are given");
  std::vector<u8> parameters(kernel.parameter_bytes);
  if (pointers) {
    for (size_t i = 0; i < kernel.parameter_offsets.size(); ++i)
      std::memcpy(&parameters[kernel.parameter_offsets[i]], pointers[i], kernel.function.parameters[i].bytes);
    return parameters;
  }
  const u8* buffer = nullptr;
  size_t bytes = 0;
  for (; extra && *extra != CU_LAUNCH_PARAM_END; extra += 2) {
    if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = static_cast<const u8*>(extra[1]);
    else if (*extra == CU_LAUNCH_PARAM_BUFFER_SIZE) bytes = out(static_cast<size_t*>(extra[1]));
    else refuse(kernel, CUDA_ERROR_INVALID_VALUE, "an unknown key in extra");
  }
  if (bytes != parameters.size() || (bytes && !buffer))
    refuse(kernel, CUDA_ERROR_INVALID_VALUE, "it takes ", parameters.size(), " bytes of parameters, and got ",
           bytes);
  std::copy_n(buffer, bytes, parameters.begin());
  return parameters;
}

int attribute_value(Kernel& kernel, CUfunction_attribute attribute) {
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return kernel.max_threads_per_block();
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: return kernel.program().static_shared_bytes;
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: return kernel.program().local_bytes;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: return kernel.registers;
    case CU_FUNC_ATTRIBUTE_PTX_VERSION: return kernel.module.syntax().architecture;
    case CU_FUNC_ATTRIBUTE_BINARY_VERSION: return architecture();
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: return kernel.max_dynamic_shared_bytes();
    case CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES: {
      int bytes = 0;
      for (const ptx::Variable& variable : kernel.module.syntax().variables)
        if (variable.space == ptx::Space::Const) bytes += variable.bytes;
      return bytes;
    }
    default: refuse(kernel, CUDA_ERROR_NOT_SUPPORTED, "function attribute ", attribute);
  }
}

}  // namespace

extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return in_context([&](Context& context) {
    context.modules.create(&out(module), &out(static_cast<const u8*>(image)), driver().memory,
                           context.ordinal);
    ++driver().counters.modules;
  });
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned count, CUjit_option* options,
                            void** values) {
  for (unsigned i = 0; i < count; ++i)  // the logs stay empty: an error's details are in its string
    if (options[i] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES || options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
      values[i] = nullptr;
  return cuModuleLoadData(module, image);
}

CUresult cuModuleLoad(CUmodule* module, const char* path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) return after_init([&] { fail(CUDA_ERROR_FILE_NOT_FOUND, path); });
  return cuModuleLoadData(module, std::string(std::istreambuf_iterator<char>(file), {}).c_str());
}

CUresult cuModuleUnload(CUmodule handle) {
  return in_context([&](Context& context) {
    const Module& module = context.modules.at(handle);
    context.streams.synchronize();
    for (auto kernel = context.kernels.begin(); kernel != context.kernels.end();)
      kernel = &(*kernel)->module == &module ? context.kernels.erase(kernel) : std::next(kernel);
    context.modules.destroy(handle);
    ++driver().counters.unloads;
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return in_context([&](Context& context) {
    Kernel* kernel = context.modules.at(module).kernel(&out(name));
    if (!kernel) fail(CUDA_ERROR_NOT_FOUND, "the module has no kernel `", name, "`");
    context.kernels.insert(kernel);
    out(function) = reinterpret_cast<CUfunction>(kernel);
  });
}

CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* bytes, CUmodule module, const char* name) {
  return in_context([&](Context& context) {
    const Span* variable = context.modules.at(module).variable(&out(name));
    if (!variable) fail(CUDA_ERROR_NOT_FOUND, "the module has no variable `", name, "`");
    if (address) *address = variable->address;
    if (bytes) *bytes = variable->bytes;
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  return in_context(
      [&](Context& context) { out(value) = attribute_value(context.kernel(function), attribute); });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return in_context([&](Context& context) {
    Kernel& kernel = context.kernel(function);
    if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) return;  // a hint about speed
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
      refuse(kernel, CUDA_ERROR_NOT_SUPPORTED, "setting function attribute ", attribute);
    const int limit = most_shared_bytes() - kernel.program().static_shared_bytes;
    if (value < 0 || value > limit)
      refuse(kernel, CUDA_ERROR_INVALID_VALUE, value,
             " bytes of dynamic shared memory are over the device's limit of ", limit);
    kernel.dynamic_shared_opt_in = value;
  });
}

// A hint about speed.
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache) {
  return in_context([&](Context& context) { context.kernel(function); });
}

// PyCUDA calls this before each launch. It concerns only cuLaunchGrid, which is not supported.
CUresult cuFuncSetBlockShape(CUfunction function, int, int, int) {
  return in_context([&](Context& context) { context.kernel(function); });
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** pointers, void** extra) {
  return in_context([&](Context& context) {
    Kernel& kernel = context.kernel(function);
    Launch launch = {kernel.name(),
                     &kernel.program(),
                     {grid_x, grid_y, grid_z},
                     {block_x, block_y, block_z},
                     shared_bytes,
                     {},
                     context.ordinal};
    check_limits(kernel, launch);
    launch.parameters = gather_parameters(kernel, pointers, extra);
    auto work = [launch = std::move(launch), lifetime = kernel.lifetime()] {
      if (lifetime.expired()) fail(CUDA_ERROR_LAUNCH_FAILED, "a graph runs a kernel of an unloaded module");
      run(launch, driver().memory, driver().profile.get());
    };
    Counters counts = {};
    counts.kernels = 1;
    context.submit(stream, std::move(work), counts);
  });
}

}  // extern "C"
