// The tile core's last layer. Sums pass through shared memory, so that the lanes can take them in the order that
// suits the result. Each warp calls `finish` with bands of up to 32 rows, and their first row and column in the tile.
// PAD more floats in each row keep the lanes in different banks.
template <u32 PAD, typename Left, typename Right, u32 WARP_ROWS, u32 WARP_COLUMNS, typename Finish>
INLINE void drain(const WarpMma<Left, Right, WARP_ROWS, WARP_COLUMNS>& mma, char* shared, Finish finish) {
  typedef WarpMma<Left, Right, WARP_ROWS, WARP_COLUMNS> Mma;
  constexpr u32 BAND = MIN(WARP_ROWS, 32);
  const auto sums = (f32(*)[WARP_COLUMNS + PAD])shared + threadIdx.x / 32 * BAND;
#pragma unroll
  for (u32 first = 0; first < Mma::TM; first += BAND / 8) {
#pragma unroll
    for (u32 i = 0; i < BAND / 8; ++i)
#pragma unroll
      for (u32 j = 0; j < Mma::TN; ++j) sums[Mma::A::place(i)][Mma::B::place(j)] = mma.sum[first + i][j];
    __syncwarp();
    finish(sums, mma.row + first * 8, mma.column);
    __syncwarp();
  }
}
