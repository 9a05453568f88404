// The syntax of PTX. Every string_view points into the module's text.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "common.h"
#include "device.h"

namespace gpusim::ptx {

enum class Kind { Predicate, Bits, Unsigned, Signed, Float, BFloat };

struct Type {
  Kind kind;
  int bits;

  bool is_float() const { return kind == Kind::Float || kind == Kind::BFloat; }
  int bytes() const { return bits / 8; }
  bool operator==(const Type& other) const { return kind == other.kind && bits == other.bits; }
};

constexpr Type kPred{Kind::Predicate, 1}, kB16{Kind::Bits, 16}, kB32{Kind::Bits, 32}, kB64{Kind::Bits, 64};
constexpr Type kS32{Kind::Signed, 32}, kF32{Kind::Float, 32}, kF64{Kind::Float, 64};

std::optional<Type> type_named(std::string_view name);  // "u32", with no dot

enum class Space { Generic, Register, Global, Const, Shared, Local, Param };

std::optional<Space> space_named(std::string_view name);

struct Operand {
  enum Form { Name, Integer, Real, Address, List } form = Name;
  std::string_view name;       // a Name, or the base of an Address
  s64 integer = 0;             // an Integer, or the offset from `name`
  double real = 0;             // a Real; `integer` then holds the bits as written
  int real_bits = 0;           // 32 for 0f..., 64 for the rest
  bool negated = false;        // !p
  std::vector<Operand> items;  // {a, b}, (a, b) or a|b

  u64 bits_as(Type type) const;  // of a literal
};

struct Variable {
  std::string_view name;
  Space space = Space::Register;
  Type type = kB32;
  u32 align = 0;
  u64 bytes = 0;          // 0 for an array of open size
  bool numbered = false;  // %r<10> declares %r0 to %r9
  std::vector<Operand> initial;
};

struct Statement {
  enum Form { Instruction, Label, BranchTargets } form = Instruction;
  std::string_view text;
  std::string_view name;  // the opcode with its modifiers, or the label
  std::optional<Operand> guard;
  std::vector<Operand> operands;
  int scope = 0;
};

struct Scope {
  int parent;  // -1 for the function's own
  std::vector<Variable> variables;
};

struct Body {
  std::vector<Scope> scopes;
  std::vector<Statement> statements;
};

struct Function {
  std::string_view name;
  bool is_kernel = false;
  std::vector<Variable> results, parameters;
  u64 max_threads = device::kMaxThreadsPerBlock;  // __launch_bounds__
  std::optional<Dim3> required_block;
  std::string_view body;  // not parsed until it is needed
};

struct Module {
  int architecture = 0, major_version = 0, minor_version = 0;
  bool architecture_specific = false;  // as sm_90a is: later devices do not run it
  std::vector<Variable> variables;
  std::map<std::string_view, Function> functions;  // those with a body
};

Module parse_module(std::string_view text);
Body parse_body(std::string_view text);

}  // namespace gpusim::ptx
