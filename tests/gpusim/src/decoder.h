// Translates PTX statements into instructions.
//
// Each opcode has a rule, in one of the ops_*.cpp files. A rule takes the modifiers that it understands and
// emits one or more instructions. A modifier that no rule took makes the statement unknown, so nothing is
// silently ignored. Calls are expanded in place.
#pragma once

#include <initializer_list>
#include <unordered_map>

#include "symbols.h"

namespace gpusim {

Program decode(const Kernel& kernel);

class Decoder {
 public:
  using Operand = ptx::Operand;
  using Type = ptx::Type;

  explicit Decoder(const Kernel& kernel);
  Program finish() &&;

  // The statement's modifiers.
  bool has(std::string_view modifier) const;
  bool take(std::string_view modifier);
  std::string_view take_any(std::initializer_list<std::string_view> choices);  // empty if there is none
  void ignore_prefixed(std::string_view prefix);
  Type take_type();
  ptx::Space take_space();
  [[noreturn]] void unknown() const;

  // Its operands. A register of another width than `type` is converted before or after the statement.
  size_t operand_count() const { return statement_->operands.size(); }
  const Operand& operand(size_t index) const;
  std::vector<Operand> items(size_t index) const;  // the parts of {a, b} or a|b; else just the operand
  s64 count(size_t index) const;                   // a constant that is not negative
  Register source(const Operand& operand, Type type);
  Register result(const Operand& operand, Type type);
  Register source(size_t index, Type type) { return source(operand(index), type); }
  Register result(size_t index, Type type) { return result(operand(index), type); }
  Symbol symbol(std::string_view name) { return symbols.find(*frame_, statement_->scope, name); }
  Register temporary(Type type);  // lives until the statement ends
  Register carry_flag() const { return carry_flag_; }

  // The returned reference holds until the next instruction is emitted.
  Instruction& emit(Handler run, std::initializer_list<Register> operands);
  Instruction& emit(Flow flow, Handler run, std::initializer_list<Register> operands);
  // The usual form: one result, then `sources` operands, all of one type.
  Instruction& emit_uniform(Handler run, Type type, int sources);
  // Emits an intermediate step and returns the temporary that holds its result.
  Register compute(Handler run, Type type, std::initializer_list<Register> sources);

  void branch(std::string_view label);
  void branch_indexed(Register index, std::string_view table);
  void call(const ptx::Function& callee, const std::vector<Operand>& results,
            const std::vector<Operand>& arguments);
  void leave();

  const Kernel& kernel;
  Program program;
  Symbols symbols;

 private:
  // The labels of one expansion of a function.
  struct Expansion {
    struct Use {
      u32 pc;
      int scope;
      std::string_view label;
    };
    std::map<std::pair<int, std::string_view>, u32> labels;
    std::vector<Use> uses;
    std::vector<u32> returns;
  };

  void expand(Frame& frame);
  void translate(const ptx::Statement& statement);
  void keep_register_use(u32 first_pc, std::string_view opcode);
  void resolve(const Expansion& expansion);
  u32 pc() const { return program.code.size(); }

  Frame* frame_ = nullptr;
  Expansion* expansion_ = nullptr;
  const ptx::Statement* statement_ = nullptr;
  std::vector<std::string_view> modifiers_;
  Instruction blank_;  // carries the statement's guard
  std::vector<Instruction> after_statement_;
  Program::RegisterUse use_;  // by the statement
  std::map<int, std::vector<Register>> temporaries_;  // by width
  std::map<int, size_t> temporaries_used_;
  Register carry_flag_;
};

using Rules = std::unordered_map<std::string_view, void (*)(Decoder&)>;

void add_control_rules(Rules&);
void add_move_rules(Rules&);
void add_arithmetic_rules(Rules&);
void add_bit_rules(Rules&);
void add_compare_rules(Rules&);
void add_convert_rules(Rules&);
void add_memory_rules(Rules&);
void add_warp_rules(Rules&);
void add_matrix_rules(Rules&);
void add_async_rules(Rules&);
void add_warpgroup_rules(Rules&);

template <class T>
bool is(ptx::Type type) {
  if (type.bits != 8 * sizeof(T)) return false;
  if (std::is_floating_point_v<T>) return type.kind == ptx::Kind::Float;
  if (std::is_signed_v<T>) return type.kind == ptx::Kind::Signed;
  return type.kind == ptx::Kind::Unsigned || type.kind == ptx::Kind::Bits;
}

// Returns choose(T()) for the T among Types that stands for `type`.
template <class... Types, class Choose>
Handler for_type(const Decoder& decoder, ptx::Type type, Choose choose) {
  Handler handler = nullptr;
  ((is<Types>(type) && (handler = choose(Types()))) || ...);
  if (!handler) decoder.unknown();
  return handler;
}

// The handler for a function template over a list of types: LANEWISE(d, type, add, u32, u64).
#define LANEWISE(decoder, type, function, ...) \
  for_type<__VA_ARGS__>(decoder, type, [](auto tag) { return lanewise<function<decltype(tag)>>; })
#define INTEGERS u16, u32, u64, s16, s32, s64
#define FLOATS float, double

inline ptx::Type as_bits(ptx::Type type) { return {ptx::Kind::Bits, type.bits}; }

}  // namespace gpusim
