#include "module.h"

#include <algorithm>

#include "decoder.h"
#include "installation.h"

namespace gpusim {

Kernel::Kernel(const Module& module, const ptx::Function& function, u32 registers)
    : module(module), function(function), registers(registers) {
  for (const ptx::Variable& parameter : function.parameters) {
    parameter_offsets.push_back(round_up(parameter_bytes, parameter.align));
    parameter_bytes = parameter_offsets.back() + parameter.bytes;
  }
}

const Program& Kernel::program() {
  try {
    if (!program_) program_ = std::make_shared<Program>(decode(*this));
  } catch (const Error& error) {
    fail(error.code, "kernel `", name(), "`: ", error.message);
  }
  return *program_;
}

u32 Kernel::max_threads_per_block() const {
  // Each quarter of a multiprocessor holds whole warps, and gives a thread its registers eight at a time.
  const u64 warps = device::kRegistersPerBlock / 4 / (round_up(std::max(registers, 1u), 8) * kLanes) * 4;
  return std::min<u64>({device::kMaxThreadsPerBlock, function.max_threads, warps * kLanes});
}

u32 Kernel::max_dynamic_shared_bytes() {
  return dynamic_shared_opt_in.value_or(device::kSharedBytes - program().static_shared_bytes);
}

Module::Module(const void* image, GlobalMemory& memory, int ordinal)
    : memory_(memory), image_(read_image(image)), syntax_(ptx::parse_module(image_.ptx)) {
  if (syntax_.architecture_specific && u32(syntax_.architecture) != architecture())
    fail(CUDA_ERROR_INVALID_PTX, "the PTX is for sm_", syntax_.architecture, "a, and this device is sm_",
         architecture());
  if (syntax_.architecture > architecture())
    fail(CUDA_ERROR_INVALID_PTX, "the PTX is for sm_", syntax_.architecture, ", newer than this device");
  check_toolkit(syntax_.major_version, syntax_.minor_version, !image_.registers.empty());
  try {
    create_variables(ordinal);
  } catch (...) {
    memory_.release_all(this);
    throw;
  }
}

void Module::create_variables(int ordinal) {
  for (const ptx::Variable& declared : syntax_.variables) {
    if (declared.space == ptx::Space::Shared) continue;
    if (!declared.bytes) fail(CUDA_ERROR_INVALID_PTX, "`", declared.name, "` is declared and never defined");
    const Span& span = variables_[declared.name] =
        memory_.allocate(Allocation::Variable, declared.bytes, this, ordinal);
    std::memset(span.data, 0, span.bytes);  // PTX promises zeros here
    u8* out = span.data;
    for (const ptx::Operand& item : declared.initial) {
      u64 bits = item.bits_as(declared.type);
      if (item.form == ptx::Operand::Name) {
        const Span* pointee = variable(item.name);
        if (!pointee) fail(CUDA_ERROR_NOT_SUPPORTED, "the address of `", item.name, "` as an initial value");
        bits += pointee->address;
      }
      std::memcpy(out, &bits, declared.type.bytes());
      out += declared.type.bytes();
    }
  }
}

Kernel* Module::kernel(std::string_view name) {
  const auto found = syntax_.functions.find(name);
  if (found == syntax_.functions.end() || !found->second.is_kernel) return nullptr;
  const auto count = image_.registers.find(name);
  const u32 registers = count == image_.registers.end() ? 0 : count->second;
  return &kernels_.try_emplace(found->first, *this, found->second, registers).first->second;
}

const Span* Module::variable(std::string_view name) const {
  const auto found = variables_.find(name);
  return found == variables_.end() ? nullptr : &found->second;
}

}  // namespace gpusim
