#include "symbols.h"

#include <algorithm>

namespace gpusim {

using ptx::Space;

namespace {

// Unused addresses before each shared variable, so that running off one does not land in the next.
constexpr u32 kSharedGap = 1024;

bool declares(const ptx::Variable& variable, std::string_view name) {
  if (!variable.numbered) return variable.name == name;
  const size_t stem = variable.name.size();
  return name.size() > stem && name.substr(0, stem) == variable.name &&
         name.find_first_not_of("0123456789", stem) == name.npos;
}

std::optional<Program::SpecialRegister> special_named(std::string_view name) {
  static const std::map<std::string_view, Special> specials = {
      {"%tid", Special::ThreadIndex},
      {"%ntid", Special::BlockSize},
      {"%ctaid", Special::BlockIndex},
      {"%nctaid", Special::GridSize},
      {"%laneid", Special::Lane},
      {"%warpid", Special::WarpIndex},
      {"%lanemask_eq", Special::LanesEqual},
      {"%lanemask_lt", Special::LanesBelow},
      {"%lanemask_le", Special::LanesUpTo},
      {"%lanemask_gt", Special::LanesAbove},
      {"%lanemask_ge", Special::LanesFrom},
      {"%dynamic_smem_size", Special::DynamicSharedBytes},
  };
  const size_t dot = name.find('.');
  const auto found = specials.find(name.substr(0, dot));
  const int axis = dot == name.npos ? 0 : name.back() - 'x';
  if (found == specials.end() || axis < 0 || axis > 2) return std::nullopt;
  return Program::SpecialRegister{0, found->second, axis};
}

}  // namespace

Symbols::Symbols(const Kernel& kernel, Program& program) : kernel_(kernel), program_(program) {
  literal(ptx::kPred, true);  // the first register, kTrue
  for (size_t i = 0; i < kernel.parameter_offsets.size(); ++i) {
    const ptx::Variable& parameter = kernel.function.parameters[i];
    frame(kernel.function).placed[0][parameter.name] = {Space::Param, parameter.type,
                                                        kernel.parameter_offsets[i]};
  }
}

Frame& Symbols::frame(const ptx::Function& function) {
  if (!frames_.count(&function)) {
    Frame frame{&function, ptx::parse_body(function.body), {}};
    frame.placed.resize(frame.body.scopes.size());
    frames_.emplace(&function, std::move(frame));
  }
  return frames_.at(&function);
}

Symbol Symbols::find(Frame& frame, int scope, std::string_view name) {
  for (; scope >= 0; scope = frame.body.scopes[scope].parent) {
    auto& placed = frame.placed[scope];
    if (const auto found = placed.find(name); found != placed.end()) return found->second;
    for (const ptx::Variable& variable : frame.body.scopes[scope].variables)
      if (declares(variable, name)) return placed[name] = place(variable);
  }
  if (!globals_.count(name)) globals_[name] = find_global(name);
  return globals_[name];
}

Symbol Symbols::find_global(std::string_view name) {
  for (const ptx::Variable& variable : kernel_.module.syntax().variables)
    if (variable.name == name) return place(variable);
  if (name == "WARP_SZ") return {Space::Register, ptx::kB32, literal(ptx::kB32, kLanes)};
  if (auto special = special_named(name)) {
    special->where = new_register(ptx::kB32);
    program_.specials.push_back(*special);
    return {Space::Register, ptx::kB32, special->where};
  }
  fail(CUDA_ERROR_NOT_SUPPORTED, "the name `", name, "` is unknown or not supported");
}

Symbol Symbols::place(const ptx::Variable& variable) {
  switch (variable.space) {
    case Space::Register: return {Space::Register, variable.type, new_register(variable.type)};
    case Space::Local:
    case Space::Param: {  // the arguments of a call are kept in local memory
      const u64 address = round_up(program_.local_bytes, variable.align);
      if (address + variable.bytes > device::kLocalBytes)
        fail(CUDA_ERROR_INVALID_VALUE, "a thread needs more than ", device::kLocalBytes,
             " bytes of local memory");
      program_.local_bytes = address + variable.bytes;
      return {Space::Local, variable.type, address};
    }
    case Space::Shared: {
      if (!variable.bytes) {
        dynamic_shared_align_ = std::max(dynamic_shared_align_, variable.align);
        return {Space::Shared, variable.type, 0, true};
      }
      const u64 total = round_up(program_.static_shared_bytes, variable.align) + variable.bytes;
      if (total > device::kSharedBytes)
        fail(CUDA_ERROR_INVALID_PTX, "static shared memory is over the limit of ", device::kSharedBytes,
             " bytes");
      program_.static_shared_bytes = total;
      program_.shared_variables.push_back({variable.name, place_shared(variable.align), u32(variable.bytes)});
      return {Space::Shared, variable.type, program_.shared_variables.back().address};
    }
    default:
      const Span* span = kernel_.module.variable(variable.name);
      if (!span)
        fail(CUDA_ERROR_NOT_SUPPORTED, "`", variable.name, "` is a global variable inside a function");
      return {Space::Global, variable.type, span->address};
  }
}

// An address with the declared alignment and no more, so that code cannot rely on luck.
u32 Symbols::place_shared(u32 align) {
  const auto& variables = program_.shared_variables;
  const u32 end = variables.empty() ? 0 : variables.back().address + variables.back().bytes;
  return round_up(end + kSharedGap, 2 * align) + align;
}

Register Symbols::new_register(ptx::Type type) {
  const auto reserve = [&](u32 bytes) { return (program_.register_bytes += bytes) - bytes; };
  if (type.bits > 1) return reserve(type.bits > 32 ? 2 * kRegisterBytes : kRegisterBytes);
  if (next_predicate_ % kRegisterBytes == 0) next_predicate_ = reserve(kRegisterBytes);  // for 32 of them
  return (next_predicate_ += sizeof(Mask)) - sizeof(Mask);
}

Register Symbols::literal(ptx::Type type, u64 value) {
  const auto [entry, is_new] = literals_.try_emplace({storage_bits(type), value});
  if (is_new) {
    entry->second = new_register(type);
    program_.literals.push_back({entry->second, storage_bits(type), value});
  }
  return entry->second;
}

Register Symbols::address_of(const Symbol& variable, ptx::Type type) {
  if (!variable.is_dynamic_shared) return literal(type, variable.place);
  dynamic_shared_literals_.push_back(program_.literals.size());
  program_.literals.push_back({new_register(type), storage_bits(type), variable.place});
  return program_.literals.back().where;
}

void Symbols::finish() {
  program_.dynamic_shared_address = place_shared(dynamic_shared_align_);
  for (const size_t index : dynamic_shared_literals_)
    program_.literals[index].value += program_.dynamic_shared_address;
}

}  // namespace gpusim
