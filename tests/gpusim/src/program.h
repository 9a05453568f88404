// A kernel, decoded for the interpreter.
#pragma once

#include <vector>

#include "common.h"

namespace gpusim {

struct Warp;
struct Instruction;

// Carries out an instruction for the `active` lanes, of which there is at least one.
using Handler = void (*)(Warp&, const Instruction&, Mask active);

// A byte offset into a warp's register file. A predicate is one Mask. Other registers are 32 lanes of u64, or
// of u32 for all narrower types. Literals and special registers live there too: handlers see nothing else.
using Register = u32;
constexpr Register kTrue = 0;  // the predicate that guards unguarded instructions
constexpr u32 kRegisterBytes = kLanes * sizeof(u32);  // of a narrow one

enum class Flow : u8 {
  Next,
  Branch,  // to `target`
  Switch,  // to Program::jump_tables[target][operand[0]]
  Exit,
  Collective,  // runs once every lane named in `members` is here
  SyncWarp,    // the same, but the lanes may meet at different instructions
  WholeWarp,   // a Collective of all 32 lanes
  Warpgroup,   // runs once, on the first of four warps, when all their lanes are here
  Barrier,     // operand[0] names the barrier
};

// What a profile counts an instruction as. Of those that come from one statement, only the first counts.
enum class Tally : u8 { None, Other, Arithmetic, Fma, Mma };

struct Instruction {
  Handler run = nullptr;
  Handler inner = nullptr;  // for a `run` that wraps another handler
  Register guard = kTrue;
  Mask guard_flip = 0;
  Register operand[8] = {};  // results first
  Register members = 0;
  u32 target = 0;
  s64 immediate = 0;  // an address offset, or whatever else the handler needs
  Flow flow = Flow::Next;
  bool is_volatile = false;
  Tally tally = Tally::None;
};

enum class Special : u8 {
  ThreadIndex,
  BlockSize,
  BlockIndex,
  GridSize,  // these have an axis
  Lane,
  WarpIndex,
  LanesEqual,
  LanesBelow,
  LanesUpTo,
  LanesAbove,
  LanesFrom,
  DynamicSharedBytes,
};

struct Program {
  struct Literal {
    Register where;
    int bits;  // 1, 32 or 64
    u64 value;
  };
  struct SpecialRegister {
    Register where;
    Special which;
    int axis;
  };
  struct SharedVariable {
    std::string_view name;
    u32 address, bytes;
  };
  struct RegisterUse {
    std::vector<Register> sources, results;
    bool is_move = false;
  };

  std::vector<Instruction> code;
  std::vector<std::string_view> source;  // the PTX that each instruction came from
  std::vector<std::vector<u32>> jump_tables;
  std::vector<Register> long_operands;  // of instructions that have too many, each from its `target` on

  bool has_wgmma = false;
  std::vector<RegisterUse> register_uses;  // if so, those of each statement, at its first instruction

  u32 register_bytes = 0;
  std::vector<Literal> literals;
  std::vector<SpecialRegister> specials;

  u32 local_bytes = 0;
  std::vector<SharedVariable> shared_variables;
  u32 static_shared_bytes = 0;
  u32 dynamic_shared_address = 0;   // past all the static variables
  u32 narrowest_shared_access = 4;  // in bytes; races are tracked no finer than this
};

// Where the state spaces appear among generic addresses. Global and constant addresses need no window.
constexpr u64 kWindowBytes = u64{1} << 32;
constexpr u64 kSharedWindow = u64{1} << 52, kLocalWindow = u64{2} << 52, kParamWindow = u64{3} << 52;

}  // namespace gpusim
