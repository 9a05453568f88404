// The tile core's third layer: the main loop, which sums over [start, stop) of the depth for the tile at (m0, n0).
// While one stage is multiplied, the next STAGES - 1 are on their way. Its only barrier is __syncthreads, which
// every thread reaches equally often, so it cannot hang.
template <u32 STAGES, typename Mma, typename CopyLeft, typename CopyRight>
INLINE void accumulate(Mma& mma, char* shared, idx m0, idx n0, idx start, idx stop, CopyLeft copy_left, CopyRight copy_right) {
  typedef typename Mma::Left Left;
  typedef typename Mma::Right Right;
  static_assert(STAGES >= 2, "one stage is multiplied while another arrives");
  constexpr u32 DEPTH = Left::DEPTH, BYTES = Left::BYTES + Right::BYTES;

  const auto fetch = [&](u32 stage, idx depth) {
    if (depth < stop) {
      Left{shared + stage * BYTES}.template fill<Mma::THREADS>(m0, depth, copy_left);
      Right{shared + stage * BYTES + Left::BYTES}.template fill<Mma::THREADS>(n0, depth, copy_right);
    }
    close_copies();
  };
#pragma unroll 1
  for (u32 stage = 0; stage < STAGES - 1; ++stage) fetch(stage, start + stage * DEPTH);
  u32 ready = 0, spent = STAGES - 1;
#pragma unroll 1
  for (idx depth = start; depth < stop; depth += DEPTH) {
    await_copies<STAGES - 2, Mma::IS_ASYNC>();  // its barrier also says that every warp is done with the spent stage
    const Left left{shared + ready * BYTES};
    const Right right{shared + ready * BYTES + Left::BYTES};
    if constexpr (Mma::IS_ASYNC) mma.start(left, right);  // it runs while the next addresses are worked out
    fetch(spent, depth + (STAGES - 1) * DEPTH);
    if constexpr (Mma::IS_ASYNC) mma.finish();
    else mma.multiply(left, right);
    spent = ready, ready = ready == STAGES - 1 ? 0 : ready + 1;
  }
  await_copies<0>();
}
