#include "decoder.h"

#include <algorithm>

#include "lanes.h"

namespace gpusim {

using ptx::Space;

namespace {

const Rules& rules() {
  static const Rules all = [] {
    Rules rules;
    for (const auto add : {add_control_rules, add_move_rules, add_arithmetic_rules, add_bit_rules,
                           add_compare_rules, add_convert_rules, add_memory_rules, add_warp_rules,
                           add_matrix_rules, add_async_rules, add_warpgroup_rules})
      add(rules);
    return rules;
  }();
  return all;
}

Tally tally_of(std::string_view opcode, const Decoder& d) {
  static const Rules arithmetic = [] {
    Rules rules;
    for (const auto add : {add_arithmetic_rules, add_bit_rules, add_compare_rules, add_convert_rules})
      add(rules);
    return rules;
  }();
  if (opcode == "fence") return Tally::None;
  if (opcode == "mma" || (opcode == "wgmma" && d.has("mma_async"))) return Tally::Mma;
  if (opcode == "fma" || (opcode == "mad" && (d.has("f32") || d.has("f64")))) return Tally::Fma;
  return opcode == "selp" || arithmetic.count(opcode) ? Tally::Arithmetic : Tally::Other;
}

bool negation(bool value) { return !value; }

}  // namespace

Program decode(const Kernel& kernel) { return Decoder(kernel).finish(); }

Decoder::Decoder(const Kernel& kernel)
    : kernel(kernel), symbols(kernel, program), carry_flag_(symbols.new_register(ptx::kPred)) {
  expand(symbols.frame(kernel.function));
}

Program Decoder::finish() && {
  program.code.emplace_back().flow = Flow::Exit;
  program.source.push_back("}");
  // A jump to the final `ret` becomes an exit of its own, which tells an early return from a skipped barrier.
  for (bool changed = true; std::exchange(changed, false);)
    for (Instruction& in : program.code)
      if (in.flow == Flow::Branch && program.code[in.target].flow == Flow::Exit &&
          program.code[in.target].guard == kTrue) {
        in.flow = Flow::Exit;
        changed = true;
      }
  program.register_uses.resize(program.has_wgmma ? program.code.size() : 0);
  symbols.finish();
  return std::move(program);
}

void Decoder::expand(Frame& frame) {
  if (frame.running)
    fail(CUDA_ERROR_NOT_SUPPORTED, "recursion is not supported, in `", frame.function->name, "`");
  Expansion expansion;
  Frame* const outer_frame = std::exchange(frame_, &frame);
  Expansion* const outer_expansion = std::exchange(expansion_, &expansion);
  frame.running = true;
  for (const ptx::Statement& statement : frame.body.statements) {
    if (statement.form == ptx::Statement::Label) expansion.labels[{statement.scope, statement.name}] = pc();
    if (statement.form == ptx::Statement::Instruction) translate(statement);
  }
  resolve(expansion);
  frame.running = false;
  frame_ = outer_frame;
  expansion_ = outer_expansion;
}

void Decoder::resolve(const Expansion& expansion) {
  const auto address = [&](int scope, std::string_view label) {
    for (; scope >= 0; scope = frame_->body.scopes[scope].parent)
      if (const auto found = expansion.labels.find({scope, label}); found != expansion.labels.end())
        return found->second;
    fail(CUDA_ERROR_INVALID_PTX, "there is no label `", label, "`");
  };
  for (const auto& [at, scope, label] : expansion.uses) {
    Instruction& in = program.code[at];
    if (in.flow == Flow::Branch) in.target = address(scope, label);
    else program.jump_tables[in.target].push_back(address(scope, label));
  }
  for (const u32 at : expansion.returns) program.code[at].target = pc();
}

void Decoder::translate(const ptx::Statement& statement) {
  statement_ = &statement;
  temporaries_used_.clear();
  modifiers_.clear();
  for (size_t start = 0; start <= statement.name.size(); start += modifiers_.back().size() + 1)
    modifiers_.push_back(statement.name.substr(start, statement.name.find('.', start) - start));
  const auto rule = rules().find(modifiers_.front());
  if (rule == rules().end()) unknown();
  modifiers_.erase(modifiers_.begin());

  blank_ = {};
  if (statement.guard) {
    blank_.guard = symbol(statement.guard->name).place;
    blank_.guard_flip = statement.guard->negated ? kAllLanes : 0;
  }
  const u32 first = pc();
  const Tally tally = tally_of(rule->first, *this);
  rule->second(*this);
  // After a call, the first instruction may be the callee's.
  if (first < pc() && program.code[first].tally == Tally::None) program.code[first].tally = tally;
  if (!modifiers_.empty()) unknown();
  for (const Instruction& in : std::exchange(after_statement_, {})) emit(nullptr, {}) = in;
  keep_register_use(first, rule->first);
}

// A wgmma claims its registers itself, and a call has none.
void Decoder::keep_register_use(u32 first_pc, std::string_view opcode) {
  Program::RegisterUse use = std::exchange(use_, {});
  const bool may_have_wgmma = kernel.module.syntax().architecture_specific;
  if (!may_have_wgmma || first_pc == pc() || opcode == "wgmma" || opcode == "call") return;
  use.is_move = opcode == "mov";
  program.register_uses.resize(pc());
  program.register_uses[first_pc] = std::move(use);
}

void Decoder::unknown() const {
  fail(CUDA_ERROR_NOT_SUPPORTED, "unknown instruction `", statement_->text, "`");
}

bool Decoder::has(std::string_view modifier) const {
  return std::count(modifiers_.begin(), modifiers_.end(), modifier);
}

bool Decoder::take(std::string_view modifier) {
  const auto found = std::find(modifiers_.begin(), modifiers_.end(), modifier);
  return found != modifiers_.end() && (modifiers_.erase(found), true);
}

std::string_view Decoder::take_any(std::initializer_list<std::string_view> choices) {
  for (const std::string_view choice : choices)
    if (take(choice)) return choice;
  return {};
}

void Decoder::ignore_prefixed(std::string_view prefix) {
  const auto matches = [&](std::string_view modifier) { return modifier.substr(0, prefix.size()) == prefix; };
  modifiers_.erase(std::remove_if(modifiers_.begin(), modifiers_.end(), matches), modifiers_.end());
}

ptx::Type Decoder::take_type() {
  for (const std::string_view modifier : modifiers_)
    if (const auto type = ptx::type_named(modifier)) return take(modifier), *type;
  unknown();
}

Space Decoder::take_space() {
  for (const std::string_view modifier : modifiers_)
    if (const auto space = ptx::space_named(modifier)) return take(modifier), *space;
  return Space::Generic;
}

const ptx::Operand& Decoder::operand(size_t index) const {
  if (index >= operand_count()) unknown();
  return statement_->operands[index];
}

std::vector<ptx::Operand> Decoder::items(size_t index) const {
  return operand(index).form == Operand::List ? operand(index).items : std::vector{operand(index)};
}

s64 Decoder::count(size_t index) const {
  if (operand(index).form != Operand::Integer || operand(index).integer < 0) unknown();
  return operand(index).integer;
}

Register Decoder::source(const Operand& operand, Type type) {
  if (operand.form == Operand::Integer || operand.form == Operand::Real)
    return symbols.literal(type, operand.bits_as(type));
  if (operand.form != Operand::Name) unknown();
  Symbol found = symbol(operand.name);
  if (found.space != Space::Register) {
    found.place += operand.integer;
    return symbols.address_of(found, type);
  }
  const Register where = found.place;
  if (found.type.bits > 1) use_.sources.push_back(where);
  if (operand.negated) return compute(lanewise<negation>, type, {where});
  if (storage_bits(found.type) == storage_bits(type)) return where;
  if (storage_bits(found.type) != 64 || storage_bits(type) != 32) unknown();
  return compute(lanewise<cast<u32, u64>>, type, {where});
}

Register Decoder::result(const Operand& operand, Type type) {
  if (operand.form != Operand::Name) unknown();
  if (operand.name == "_") return temporary(type);
  const Symbol found = symbol(operand.name);
  if (found.space != Space::Register) unknown();
  if (found.type.bits > 1) use_.results.push_back(found.place);
  if (storage_bits(found.type) == storage_bits(type)) return found.place;
  if (storage_bits(found.type) != 64 || storage_bits(type) != 32) unknown();
  Instruction& widen = after_statement_.emplace_back(blank_);
  widen.run = type.kind == ptx::Kind::Signed ? lanewise<cast<s64, s32>> : lanewise<cast<u64, u32>>;
  widen.operand[0] = found.place;
  return widen.operand[1] = temporary(type);
}

Register Decoder::temporary(Type type) {
  std::vector<Register>& pool = temporaries_[storage_bits(type)];
  size_t& used = temporaries_used_[storage_bits(type)];
  if (used == pool.size()) pool.push_back(symbols.new_register(type));
  return pool[used++];
}

Instruction& Decoder::emit(Flow flow, Handler run, std::initializer_list<Register> operands) {
  program.source.push_back(statement_->text);
  Instruction& in = program.code.emplace_back(blank_);
  in.flow = flow;
  in.run = run;
  std::copy(operands.begin(), operands.end(), in.operand);
  return in;
}

Instruction& Decoder::emit(Handler run, std::initializer_list<Register> operands) {
  return emit(Flow::Next, run, operands);
}

Instruction& Decoder::emit_uniform(Handler run, Type type, int sources) {
  if (operand_count() != size_t(sources) + 1) unknown();
  Register registers[4] = {result(0, type)};
  for (int i = 1; i <= sources; ++i) registers[i] = source(i, type);
  return emit(run, {registers[0], registers[1], registers[2], registers[3]});
}

Register Decoder::compute(Handler run, Type type, std::initializer_list<Register> sources) {
  Instruction& in = emit(run, {temporary(type)});
  std::copy(sources.begin(), sources.end(), in.operand + 1);
  return in.operand[0];
}

void Decoder::branch(std::string_view label) {
  expansion_->uses.push_back({pc(), statement_->scope, label});
  emit(Flow::Branch, nullptr, {});
}

void Decoder::branch_indexed(Register index, std::string_view table) {
  for (const ptx::Statement& list : frame_->body.statements)
    if (list.form == ptx::Statement::BranchTargets && list.name == table)
      for (const Operand& label : list.operands) expansion_->uses.push_back({pc(), list.scope, label.name});
  emit(Flow::Switch, nullptr, {index}).target = program.jump_tables.size();
  program.jump_tables.emplace_back();
}

void Decoder::call(const ptx::Function& callee, const std::vector<Operand>& results,
                   const std::vector<Operand>& arguments) {
  if (!modifiers_.empty()) unknown();
  Frame& frame = symbols.frame(callee);
  // The callee's parameters become other names for the caller's variables.
  const auto bind = [&](const std::vector<ptx::Variable>& formal, const std::vector<Operand>& actual) {
    if (formal.size() != actual.size()) unknown();
    for (size_t i = 0; i < formal.size(); ++i) {
      if (actual[i].form != Operand::Name || symbol(actual[i].name).space != Space::Local) unknown();
      frame.placed[0][formal[i].name] = symbol(actual[i].name);
    }
  };
  bind(callee.results, results);
  bind(callee.parameters, arguments);

  const u32 skip = pc();
  const bool guarded = statement_->guard.has_value();
  if (guarded) emit(Flow::Branch, nullptr, {}).guard_flip ^= kAllLanes;
  expand(frame);
  if (guarded) program.code[skip].target = pc();
}

void Decoder::leave() {
  if (!frame_->function->is_kernel) expansion_->returns.push_back(pc());
  emit(frame_->function->is_kernel ? Flow::Exit : Flow::Branch, nullptr, {});
}

}  // namespace gpusim
