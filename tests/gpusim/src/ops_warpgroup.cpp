// wgmma: D = A B + D, of 64 rows, by four warps. Each handler runs once, on the first of them.
#include "decoder.h"
#include "lanes.h"
#include "matrix_descriptor.h"
#include "matrix_formats.h"

namespace gpusim {
namespace {

using ptx::kB32;
using ptx::kB64;

constexpr u32 kRows = 64, kWarpRows = 16, kMostColumns = 256;
constexpr u32 kDepthWords = 8;  // the summed axis has 32 bytes in every format

// A product keeps this in `immediate`. Its operands are the predicate scale-d, B's descriptor, and A's
// descriptor or four registers. Its accumulators are its long operands.
struct alignas(8) Form {
  u16 columns;
  bool negated, a_in_registers, a_mn_major, b_mn_major;
};

template <class Format>
class Product {
 public:
  Product(Warp& first, const Instruction& in)
      : warps_(&first),
        in_(in),
        form_(bit_cast<Form>(in.immediate)),
        accumulators_(&first.block.program.long_operands[in.target]),
        warpgroup_(first.warpgroup()),
        shared_(first.block.shared) {}

  void run() {
    claim_registers();
    const bool accumulates = uniform<bool>(in_.operand[0], "scale-d");
    Matrix a, b;
    if (form_.a_in_registers) read_fragments(a);
    else read_matrix('A', in_.operand[2], form_.a_mn_major, kRows, a);
    read_matrix('B', in_.operand[1], form_.b_mn_major, form_.columns, b);
    multiply(a, b, accumulates);
  }

 private:
  static constexpr u32 kDepth = kDepthWords * Format::kPerWord, kPerChunk = kDepth / 2;
  using Matrix = float[kDepth][kMostColumns];  // [k][m] or [k][n]

  void claim_registers() {
    const auto check = [&](const char* problem) {
      if (problem) warps_[0].fault(in_, 0, CUDA_ERROR_LAUNCH_FAILED, problem);
    };
    check(warpgroup_.issue());
    if (form_.a_in_registers)
      for (int i = 0; i < 4; ++i) check(warpgroup_.claim_fragment(in_.operand[2 + i]));
    for (u32 i = 0; i < form_.columns / 2u; ++i)
      check(warpgroup_.claim_accumulator(accumulators_[i], form_.columns * kMostColumns + kDepth));
  }

  template <class T>
  T uniform(Register where, const char* what) const {
    const T value = Source<T>(warps_[0], where)[0];
    for (u32 w = 0; w < kWarpgroupWarps; ++w)
      for (int lane = 0; lane < kLanes; ++lane)
        if (Source<T>(warps_[w], where)[lane] != value)
          warps_[w].fault(in_, lane, CUDA_ERROR_LAUNCH_FAILED, concat(what, " differs within the warpgroup"));
    return value;
  }

  // Register 2 s + h of a warp has its rows 8 h onwards, and words 4 s onwards of the summed axis.
  void read_fragments(Matrix& a) const {
    for (u32 w = 0; w < kWarpgroupWarps; ++w)
      for (u32 i = 0; i < 4; ++i) {
        const u32* words = warps_[w].lanes<u32>(in_.operand[2 + i]);
        for (int lane = 0; lane < kLanes; ++lane)
          for (int part = 0; part < Format::kPerWord; ++part)
            a[(i / 2 * 4 + lane % 4) * Format::kPerWord + part][kWarpRows * w + i % 2 * 8 + lane / 4] =
                Format::widen(words[lane], part);
      }
  }

  void read_matrix(char name, Register where, bool mn_major, u32 size, Matrix& out) {
    const MatrixDescriptor descriptor(uniform<u64>(where, "a matrix descriptor"));
    const auto read = [&](u32 address, u32 mn, float* to, u32 step) {
      check_chunk(name, address, mn);
      for (u32 i = 0; i < kPerChunk; ++i) {
        const u32 word = read_as<u32>(shared_.at(address + i / Format::kPerWord * 4));
        to[i * step] = Format::widen(word, i % Format::kPerWord);
      }
    };
    if (mn_major)
      for (u32 k = 0; k < kDepth; ++k)
        for (u32 mn = 0; mn < size; mn += kPerChunk)
          read(descriptor.mn_major(mn / kPerChunk, k), mn, &out[k][mn], 1);
    else
      for (u32 mn = 0; mn < size; ++mn)
        for (u32 chunk = 0; chunk < 2; ++chunk)
          read(descriptor.k_major(mn, chunk), mn, &out[chunk * kPerChunk][mn], kMostColumns);
  }

  // A warp reads its own rows of A. All read B, and two of them are enough to find a race with any writer.
  void check_chunk(char name, u32 address, u32 mn) {
    const Warp* reader = &warps_[name == 'A' ? mn / kWarpRows : 0];
    const auto fault = [&](CUresult code, const std::string& problem) {
      reader->fault(in_, 0, code,
                    concat("read of ", std::string(1, name), " at ", Hex{address}, ": ", problem));
    };
    const Block& block = reader->block;
    if (!shared_.holds(address, kChunkBytes))
      fault(CUDA_ERROR_ILLEGAL_ADDRESS, "shared memory " + shared_.explain(address));
    if (const auto thread = shared_.has_copies() ? shared_.copier(address, kChunkBytes) : std::nullopt)
      fault(CUDA_ERROR_LAUNCH_FAILED, block.explain_copy(*thread));
    try {
      shared_.check_warp_read(reader->index, address, kChunkBytes);
      if (name == 'B') shared_.check_warp_read((++reader)->index, address, kChunkBytes);
    } catch (const SharedMemory::Race& race) {
      fault(CUDA_ERROR_LAUNCH_FAILED, block.explain_race(race, reader->index));
    }
    const u32 index = reader->index / kWarpgroupWarps;
    if (const auto thread = shared_.proxy->unfenced_writer(index, address))
      fault(CUDA_ERROR_LAUNCH_FAILED, concat("thread ", to_text(block.thread_index(*thread)),
                                             " wrote this shared memory with no fence.proxy.async since"));
    shared_.proxy->record_read(index, warpgroup_.issued(), address);
  }

  // Register 4 j + 2 h + p of a warp has its rows 8 h onwards, and column 8 j + 2 w + p in word w.
  // As in mma, the products are exact and are summed first, and D is added last.
  void multiply(const Matrix& a, const Matrix& b, bool accumulates) const {
    Floats right[kMostColumns / 8][kDepth][2];
    for (u32 j = 0; j < form_.columns / 8u; ++j)
      for (u32 k = 0; k < kDepth; ++k)
        for (int p = 0; p < 2; ++p)
          right[j][k][p] =
              __builtin_shuffle(read_as<Floats>(&b[k][8 * j]), Picks{0, 2, 4, 6, 0, 2, 4, 6} + p);

    for (u32 row = 0; row < kRows; row += 8) {
      const Warp& warp = warps_[row / kWarpRows];
      Floats left[kDepth][kVectors];
      for (u32 k = 0; k < kDepth; ++k) {
        const Floats rows = read_as<Floats>(&a[k][row]) * (form_.negated ? -1.0f : 1.0f);
        for (int v = 0; v < kVectors; ++v)
          left[k][v] = __builtin_shuffle(rows, Picks{0, 0, 0, 0, 1, 1, 1, 1} + 2 * v);
      }
      for (u32 j = 0; j < form_.columns / 8u; ++j) {
        Floats sums[2][kVectors] = {};
        for (u32 k = 0; k < kDepth; ++k)
#pragma GCC unroll 4
          for (int v = 0; v < kVectors; ++v)
            for (int p = 0; p < 2; ++p) sums[p][v] += left[k][v] * right[j][k][p];
        for (int p = 0; p < 2; ++p) {
          Floats* d = warp.lanes<Floats>(accumulators_[4 * j + row / 8 % 2 * 2 + p]);
          for (int v = 0; v < kVectors; ++v) d[v] = accumulates ? sums[p][v] + d[v] : sums[p][v];
        }
      }
    }
  }

  Warp* const warps_;
  const Instruction& in_;
  const Form form_;
  const Register* const accumulators_;
  Warpgroup& warpgroup_;
  SharedMemory& shared_;
};

template <class Format>
void multiply(Warp& first, const Instruction& in, Mask) {
  Product<Format>(first, in).run();
}

void fence(Warp& first, const Instruction&, Mask) { first.warpgroup().fence(); }

void commit_group(Warp& first, const Instruction&, Mask) { first.warpgroup().commit(); }

void wait_group(Warp& first, const Instruction& in, Mask) {
  first.warpgroup().wait(in.immediate);
  first.block.shared.proxy->finish_reads(first.index / kWarpgroupWarps, first.warpgroup().finished());
}

// Whether the operand, which must be one of two constants, is the second.
bool flag(const Decoder& d, size_t index, s64 off, s64 on) {
  const ptx::Operand& given = d.operand(index);
  if (given.form != ptx::Operand::Integer || (given.integer != off && given.integer != on)) d.unknown();
  return given.integer == on;
}

// The operands are D, A, B, scale-d and the signs of A and B. In a 16-bit format, a flag follows for each
// matrix in shared memory, which says that it is MN-major.
void decode_product(Decoder& d) {
  const std::string_view format = d.take_any({"tf32", "bf16", "f16"});
  const bool wide = format == "tf32";
  const size_t columns = 2 * d.items(0).size();
  if (!d.take(format) || !d.take("f32") || columns % 8 || columns < 8 || columns > kMostColumns ||
      !d.take(concat("m64n", columns, wide ? "k8" : "k16")))
    d.unknown();

  Form form = {u16(columns), flag(d, 4, 1, -1) != flag(d, 5, 1, -1), d.operand(1).form == ptx::Operand::List};
  size_t next = 6;
  form.a_mn_major = !wide && !form.a_in_registers && flag(d, next++, 0, 1);
  form.b_mn_major = !wide && flag(d, next++, 0, 1);
  if (d.operand_count() != next || d.items(1).size() != (form.a_in_registers ? 4 : 1)) d.unknown();

  Register a[4] = {};
  for (size_t i = 0; i < d.items(1).size(); ++i)
    a[i] = d.source(d.items(1)[i], form.a_in_registers ? kB32 : kB64);
  const u32 first = d.program.long_operands.size();
  for (const ptx::Operand& item : d.items(0)) d.program.long_operands.push_back(d.result(item, ptx::kF32));
  const Handler run = wide ? multiply<Tf32> : format == "bf16" ? multiply<Bf16> : multiply<F16>;
  Instruction& in =
      d.emit(Flow::Warpgroup, run, {d.source(3, ptx::kPred), d.source(2, kB64), a[0], a[1], a[2], a[3]});
  in.target = first;
  in.immediate = bit_cast<s64>(form);
}

void decode_wgmma(Decoder& d) {
  const ptx::Module& module = d.kernel.module.syntax();
  if (module.architecture != 90 || !module.architecture_specific)
    fail(CUDA_ERROR_INVALID_PTX, "wgmma needs `.target sm_90a`");
  if (!d.take("sync") || !d.take("aligned")) d.unknown();
  d.program.has_wgmma = true;
  if (d.take("mma_async")) decode_product(d);
  else if (d.take("fence")) d.emit(Flow::Warpgroup, fence, {});
  else if (d.take("commit_group")) d.emit(Flow::Warpgroup, commit_group, {});
  else if (d.take("wait_group")) d.emit(Flow::Warpgroup, wait_group, {}).immediate = d.count(0);
  else d.unknown();
}

}  // namespace

void add_warpgroup_rules(Rules& rules) { rules["wgmma"] = decode_wgmma; }

}  // namespace gpusim
