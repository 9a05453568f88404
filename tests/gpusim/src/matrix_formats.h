// The operand formats of the tensor cores. Each says how many numbers a word holds, and widens one of them.
#pragma once

#include "common.h"

namespace gpusim {

struct Tf32 {
  static constexpr int kPerWord = 1;
  static float widen(u32 word, int) { return bit_cast<float>(word & 0xffffe000); }
};

struct Bf16 {
  static constexpr int kPerWord = 2;
  static float widen(u32 word, int part) { return bit_cast<float>(word >> 16 * part << 16); }
};

struct F16 {
  static constexpr int kPerWord = 2;
  static float widen(u32 word, int part) {
    const u32 bits = word >> 16 * part, size = bits & 0x7fff;
    const u32 finite = bit_cast<u32>(bit_cast<float>(size << 13) * 0x1p112f);  // corrects the exponent's bias
    return bit_cast<float>((bits & 0x8000) << 16 | finite | (size >= 0x7c00 ? 0x7f800000 : 0));
  }
};

// A register of a whole warp is 8 rows of 4 words: lane = 4 * row + word. This is two of the rows.
using Floats = float __attribute__((vector_size(32)));
using Picks = s32 __attribute__((vector_size(32)));
constexpr int kVectors = kLanes / 8;

}  // namespace gpusim
