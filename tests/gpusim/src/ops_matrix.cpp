// mma, ldmatrix and stmatrix, which treat a register of a whole warp as 8 rows of 4 words.
#include "access.h"
#include "address.h"
#include "matrix_formats.h"

namespace gpusim {
namespace {

using ptx::kB32;

template <class Format>
[[gnu::always_inline]] inline void widen(const u32* words, int part, Floats (&out)[kVectors]) {
  float* numbers = reinterpret_cast<float*>(out);
#pragma GCC unroll 1
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = Format::widen(words[lane], part);
}

// D = A B + C, of 16 rows and 8 columns. The operands are 4 registers of D, 4 of C, then A's and B's.
//   A:     register 2 s + h has rows 8 h onwards, and its 4 words are slice s of the summed axis.
//   B:     register s has a column of B in each of its rows, and slice s in its words.
//   C, D:  register 2 h + p has rows 8 h onwards, and column 2 w + p in word w.
// A product of two such numbers is exact in float32. The products are summed first, and C is added last.
template <class Format, int kSlices>
void multiply(Warp& warp, const Instruction& in, Mask) {
  const Register* d = &warp.block.program.long_operands[in.target];
  const Register *c = d + 4, *a = c + 4, *b = a + 2 * kSlices;
  constexpr int kSteps = kSlices * Format::kPerWord;
  Floats left[2][kSteps][kVectors];
  Floats right[kSteps][4][2];  // [step][word][p]: what each lane of D's registers p and 2 + p needs of B
  for (int step = 0; step < kSteps; ++step) {
    const int slice = step / Format::kPerWord, part = step % Format::kPerWord;
    for (int h = 0; h < 2; ++h) widen<Format>(warp.lanes<u32>(a[2 * slice + h]), part, left[h][step]);
    Floats columns[kVectors];
    widen<Format>(warp.lanes<u32>(b[slice]), part, columns);
    for (int p = 0; p < 2; ++p) {
      const Picks pairs = Picks{0, 8, 1, 9, 2, 10, 3, 11} + 4 * p;
      const Floats low = __builtin_shuffle(columns[0], columns[1], pairs);
      const Floats high = __builtin_shuffle(columns[2], columns[3], pairs);
      for (int word = 0; word < 4; ++word)
        right[step][word][p] = __builtin_shuffle(low, high, Picks{0, 1, 8, 9, 0, 1, 8, 9} + 2 * word);
    }
  }

  Floats results[4][kVectors];  // apart from D until the end, as D may share registers with C
  for (int h = 0; h < 2; ++h) {
    Floats sums[2][kVectors] = {};
    for (int step = 0; step < kSteps; ++step)
#pragma GCC unroll 4
      for (int word = 0; word < 4; ++word)
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          const Floats rows = __builtin_shuffle(left[h][step][v], Picks{0, 0, 0, 0, 4, 4, 4, 4} + word);
          for (int p = 0; p < 2; ++p) sums[p][v] += rows * right[step][word][p];
        }
    for (int p = 0; p < 2; ++p)
      for (int v = 0; v < kVectors; ++v)
        results[2 * h + p][v] = sums[p][v] + warp.lanes<Floats>(c[2 * h + p])[v];
  }
  for (int r = 0; r < 4; ++r)
    for (int v = 0; v < kVectors; ++v) warp.lanes<Floats>(d[r])[v] = results[r][v];
}

// Lanes 8 i to 8 i + 7 give the addresses of matrix i's rows, and count as their readers.
template <int kCount, bool kTransposed>
void load_matrices(Warp& warp, const Instruction& in, Mask) {
  Pointers rows;
  locate<Access::Read>(warp, in, kAllLanes >> (kLanes - 8 * kCount), rows);
  for (int i = 0; i < kCount; ++i) {
    u16* __restrict out = warp.lanes<u16>(in.operand[1 + i]);
    u16 matrix[8][8];
    for (int row = 0; row < 8; ++row) std::memcpy(matrix[row], rows[8 * i + row], sizeof matrix[row]);
    for (int row = 0; row < 8; ++row)
      for (int column = 0; column < 8; ++column)
        out[8 * row + column] = kTransposed ? matrix[column][row] : matrix[row][column];
  }
}

// The same lanes count as the rows' writers.
template <int kCount, bool kTransposed>
void store_matrices(Warp& warp, const Instruction& in, Mask) {
  u16 values[kLanes][8];
  for (int i = 0; i < kCount; ++i) {
    const u16* matrix = warp.lanes<u16>(in.operand[1 + i]);
    for (int row = 0; row < 8; ++row)
      for (int column = 0; column < 8; ++column)
        values[8 * i + row][column] = matrix[kTransposed ? 8 * column + row : 8 * row + column];
  }
  Pointers rows;
  locate<Access::Write>(warp, in, kAllLanes >> (kLanes - 8 * kCount), rows, reinterpret_cast<u8*>(values));
  for (int row = 0; row < 8 * kCount; ++row) std::memcpy(rows[row], values[row], sizeof values[row]);
}

void require_whole_warp(Decoder& d, Instruction& in) {
  if (!d.take("sync") || !d.take("aligned")) d.unknown();
  in.flow = Flow::WholeWarp;
  in.members = d.symbols.literal(kB32, kAllLanes);
}

struct Product {
  Handler run;
  size_t slices;
};

template <class Format>
Product take_shape(Decoder& d, std::string_view one_slice, std::string_view two_slices) {
  if (d.take(one_slice)) return {multiply<Format, 1>, 1};
  if (!d.take(two_slices)) d.unknown();
  return {multiply<Format, 2>, 2};
}

void decode_mma(Decoder& d) {
  const std::string_view format = d.take_any({"tf32", "bf16", "f16"});
  if (!d.take(format) || !d.take("f32") || !d.take("f32") || !d.take("row") || !d.take("col")) d.unknown();
  const auto [run, slices] = format == "tf32"   ? take_shape<Tf32>(d, "m16n8k4", "m16n8k8")
                             : format == "bf16" ? take_shape<Bf16>(d, "m16n8k8", "m16n8k16")
                                                : take_shape<F16>(d, "m16n8k8", "m16n8k16");
  std::vector<Register>& operands = d.program.long_operands;
  const u32 first = operands.size();
  const auto add = [&](size_t index, size_t count, ptx::Type type) {
    if (d.items(index).size() != count) d.unknown();
    for (const ptx::Operand& item : d.items(index))
      operands.push_back(index ? d.source(item, type) : d.result(item, type));
  };
  add(0, 4, ptx::kF32);
  add(3, 4, ptx::kF32);
  add(1, 2 * slices, kB32);
  add(2, slices, kB32);
  Instruction& in = d.emit(run, {});
  in.target = first;
  require_whole_warp(d, in);
}

template <bool kStores, int kCount>
Handler take_orientation(Decoder& d, size_t registers) {
  if (registers != kCount) d.unknown();
  if (kStores) return d.take("trans") ? store_matrices<kCount, true> : store_matrices<kCount, false>;
  return d.take("trans") ? load_matrices<kCount, true> : load_matrices<kCount, false>;
}

// ldmatrix has its registers first, and stmatrix its address.
template <bool kStores>
void decode_matrix_move(Decoder& d) {
  const Address address = take_address(d, !kStores);
  const bool may_be_shared = address.space == ptx::Space::Shared || address.space == ptx::Space::Generic;
  if (!may_be_shared || !d.take("m8n8") || !d.take("b16")) d.unknown();
  std::vector<Register> registers;
  for (const ptx::Operand& item : d.items(kStores))
    registers.push_back(kStores ? d.source(item, kB32) : d.result(item, kB32));
  const std::string_view count = d.take_any({"x1", "x2", "x4"});
  if (count.empty()) d.unknown();
  const Handler run = count == "x1"   ? take_orientation<kStores, 1>(d, registers.size())
                      : count == "x2" ? take_orientation<kStores, 2>(d, registers.size())
                                      : take_orientation<kStores, 4>(d, registers.size());
  Address rows = address;
  if (address.space == ptx::Space::Generic)  // one that points elsewhere ends up far out of bounds
    rows = {ptx::Space::Shared, address.base, address.narrow, s64(address.offset - kSharedWindow), {}};
  require_whole_warp(d, emit_at(d, run, rows, kChunkBytes, registers));
}

}  // namespace

void add_matrix_rules(Rules& rules) {
  rules["mma"] = decode_mma;
  rules["ldmatrix"] = decode_matrix_move<false>;
  rules["stmatrix"] = decode_matrix_move<true>;
}

}  // namespace gpusim
