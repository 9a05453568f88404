// Where the 64-bit descriptor of a wgmma says that its matrix lies in shared memory.
#pragma once

#include "common.h"

namespace gpusim {

// A matrix is made of chunks of 16 bytes, which run along K (K-major) or along M or N (MN-major).
// Eight rows of the swizzle's width, or of one chunk if there is no swizzle, are contiguous.
class MatrixDescriptor {
 public:
  explicit MatrixDescriptor(u64 bits)
      : start_(field(bits, 0)),
        leading_(field(bits, 16)),
        stride_(field(bits, 32)),
        base_offset_(bits >> 49 & 7),
        row_chunks_(bits >> 62 ? 16 >> (bits >> 62) : 1) {}

  // The address of the first or second chunk of row `mn`.
  u32 k_major(u32 mn, u32 chunk) const {
    return swizzled(mn / 8 * stride_ + in_rows(mn) + chunk * (row_chunks_ == 1 ? leading_ : kChunkBytes));
  }

  // The address of the chunk that holds elements 8 * chunk onwards of column `k`.
  u32 mn_major(u32 chunk, u32 k) const {
    if (row_chunks_ == 1) return swizzled(chunk * stride_ + in_rows(k) + k / 8 * leading_);
    return swizzled(chunk / row_chunks_ * leading_ + chunk % row_chunks_ * kChunkBytes + in_rows(k) +
                    k / 8 * stride_);
  }

 private:
  static u32 field(u64 bits, int first) { return (bits >> first & 0x3fff) * kChunkBytes; }

  u32 in_rows(u32 row) const { return row % 8 * row_chunks_ * kChunkBytes; }

  // Bits 7 and up of the address flip bits 4 and up. The base offset is the line where the pattern starts.
  u32 swizzled(u32 offset) const {
    const u32 address = start_ + offset, line = address / 128 - base_offset_;
    return address ^ (line & (row_chunks_ - 1)) * kChunkBytes;
  }

  u32 start_, leading_, stride_, base_offset_, row_chunks_;
};

}  // namespace gpusim
