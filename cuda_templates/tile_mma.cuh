// The tile core's second layer: multiplying one stage. Each warp keeps its sums in registers; its lanes form a
// grid of 8 x 4, which is also how mma.sync spreads them.

// To the nearest. mma would cut the last bits off, which biases a sum. From sm_90 on this is one instruction.
INLINE u32 to_tf32(f32 x) {
  u32 rounded;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
#endif
  return rounded;
}

// A stage as the left or the right operand of a warp's product.
template <typename S, bool LEFT>
struct Fragments : S {
  using S::ALONG_DEPTH, S::KIND, S::VECTOR, S::at, S::offset;
  static constexpr u32 LANES = LEFT ? 8 : 4;  // that share out a warp's side

  // Where this lane's sum number `i` lies along the warp's side.
  static METHOD u32 place(u32 i) {
    const u32 lane = LEFT ? threadIdx.x % 32 / 4 : threadIdx.x % 4;
    const u32 run = KIND != FLOAT32 ? (LEFT ? 1 : 2) : ALONG_DEPTH ? 1 : 4;
    return (i / run * LANES + lane) * run + i % run;
  }

  // For plain multiply-adds: this lane's values at four steps of the depth.
  template <u32 COUNT>
  METHOD void read(f32 (&values)[COUNT][4], u32 side, u32 depth) const {
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i) {
      const u32 first = i / 4 * 4, step = i % 4;
      const float4 four = *(const float4*)(ALONG_DEPTH ? at(offset(side + place(0), 0), offset(i * LANES, depth / 4))
                                                       : at(offset(0, (side + place(0)) / 4), offset(depth + step, i / 4 * LANES)));
      const f32 each[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (u32 j = 0; j < 4; ++j) (ALONG_DEPTH ? values[i][j] : values[first + j][step]) = each[j];
    }
  }

  // For mma.sync: 16 of the warp's side from `first` on, by two chunks of the depth, as four quarters. That is
  // one left operand, or two right ones.
  METHOD void read(u32 (&quarters)[4], u32 side, u32 first, u32 depth) const {
    const u32 lane = threadIdx.x % 32;
    const auto side_of = [](u32 quarter) { return (LEFT ? quarter % 2 : quarter / 2) * 8; };
    const auto depth_of = [](u32 quarter) { return (LEFT ? quarter / 2 : quarter % 2) * VECTOR; };
    if constexpr (ALONG_DEPTH) {
      const u32 own = offset(side + side_of(lane / 8) + lane % 8, depth_of(lane / 8) / VECTOR);
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(quarters[0]), "=r"(quarters[1]), "=r"(quarters[2]), "=r"(quarters[3])
                   : "r"(shared_address(at(own, offset(first, depth / VECTOR)))) : "memory");
    } else if constexpr (VECTOR == 8) {
      const u32 own = offset(depth_of(lane / 8) + lane % 8, (side + side_of(lane / 8)) / VECTOR);
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(quarters[0]), "=r"(quarters[1]), "=r"(quarters[2]), "=r"(quarters[3])
                   : "r"(shared_address(at(own, offset(depth, first / VECTOR)))) : "memory");
    } else {  // ldmatrix can transpose 16-bit elements only
      const u32 own = offset(lane % 4, side / 4 + lane / 16) + lane / 4 % 4 * 4;
#pragma unroll
      for (u32 q = 0; q < 4; ++q) quarters[q] = *(const u32*)at(own, offset(depth + depth_of(q), (first + side_of(q)) / 4));
    }
    if constexpr (KIND == TF32) {
#pragma unroll
      for (u32& value : quarters) value = to_tf32(__uint_as_float(value));
    }
  }
};

template <Arithmetic KIND>
INLINE void mma(f32* upper, f32* lower, const u32 (&a)[4], const u32* b) {
#define MMA(shape_and_types)                                                                                      \
  asm volatile("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])                                   \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (KIND == TF32) MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  else if constexpr (KIND == BFLOAT16) MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  else MMA("m16n8k16.row.col.f32.f16.f16.f32");
#undef MMA
}

// A block's product by plain multiply-adds or mma.sync, of which each warp takes WARP_ROWS x WARP_COLUMNS.
template <typename Left_, typename Right_, u32 WARP_ROWS, u32 WARP_COLUMNS>
struct WarpMma {
  typedef Left_ Left;
  typedef Right_ Right;
  typedef Fragments<Left, true> A;
  typedef Fragments<Right, false> B;
  static constexpr bool IS_ASYNC = false;
  static constexpr Arithmetic KIND = Left::KIND;
  static constexpr u32 ACROSS = Right::SIDE / WARP_COLUMNS, THREADS = Left::SIDE / WARP_ROWS * ACROSS * 32;
  static constexpr u32 TM = WARP_ROWS / 8, TN = WARP_COLUMNS / 4, DEPTH = Left::DEPTH;

  const u32 row = threadIdx.x / 32 / ACROSS * WARP_ROWS, column = threadIdx.x / 32 % ACROSS * WARP_COLUMNS;
  f32 sum[TM][TN] = {};  // of row + A::place(i) and column + B::place(j)

  METHOD void multiply(const Left left_stage, const Right right_stage) {
    const A left{left_stage};
    const B right{right_stage};
    if constexpr (KIND == FLOAT32) {
#pragma unroll
      for (u32 d = 0; d < DEPTH; d += 4) {
        f32 a[TM][4], b[TN][4];
        left.read(a, row, d), right.read(b, column, d);
#pragma unroll
        for (u32 step = 0; step < 4; ++step)
#pragma unroll
          for (u32 i = 0; i < TM; ++i)
#pragma unroll
            for (u32 j = 0; j < TN; ++j) sum[i][j] = fmaf(a[i][step], b[j][step], sum[i][j]);
      }
    } else {
#pragma unroll
      for (u32 d = 0; d < DEPTH; d += 2 * Left::VECTOR) {
        u32 a[TM / 2][4], b[TN / 4][4];
#pragma unroll
        for (u32 i = 0; i < TM / 2; ++i) left.read(a[i], row, 16 * i, d);
#pragma unroll
        for (u32 j = 0; j < TN / 4; ++j) right.read(b[j], column, 16 * j, d);
#pragma unroll
        for (u32 i = 0; i < TM; i += 2)
#pragma unroll
          for (u32 j = 0; j < TN; j += 2) mma<KIND>(sum[i] + j, sum[i + 1] + j, a[i / 2], b[j / 4] + j % 4);
      }
    }
  }
};
