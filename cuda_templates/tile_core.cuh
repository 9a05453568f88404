// The tile core of float32 products and convolutions (tiled.cu.j2).
// A block's operands pass through shared memory a stage of the depth at a time, in 16-byte chunks. Each warp
// keeps its sums in registers; its lanes form a grid of 8 x 4, which is also how mma.sync spreads them.
enum Arithmetic { FLOAT32, TF32, BFLOAT16, FLOAT16 };

INLINE u32 shared_address(const void* cell) { return (u32)__cvta_generic_to_shared(cell); }

// Start to copy a chunk, or zeros if it is not `wanted`. Before sm_80 the copy is done at once.
INLINE void copy_chunk(char* cell, const void* source, bool wanted) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(cell)),
               "l"(__cvta_generic_to_global(source)), "r"(wanted ? 16 : 0) : "memory");
#else
  *(uint4*)cell = wanted ? *(const uint4*)source : uint4{};
#endif
}

INLINE void close_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Wait until all but the latest PENDING groups have arrived, for the whole block.
template <int PENDING>
INLINE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
  __syncthreads();
}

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

// SIDE x DEPTH elements of one operand. Its lines run the way that the operand does in global memory.
template <Arithmetic KIND, u32 SIDE, u32 DEPTH, bool ALONG_DEPTH, bool LEFT>
struct Stage {
  static constexpr u32 VECTOR = KIND >= BFLOAT16 ? 8 : 4;
  static constexpr u32 CHUNKS = (ALONG_DEPTH ? DEPTH : SIDE) / VECTOR, BYTES = SIDE * DEPTH / VECTOR * 16;
  static constexpr u32 LANES = LEFT ? 8 : 4;  // that share out a warp's side
  char* cells;

  // Each line's chunks are permuted, so that the lines which are read together lie in different banks.
  static __device__ __forceinline__ u32 offset(u32 line, u32 chunk) {
    const u32 swizzle = !ALONG_DEPTH && VECTOR == 4 ? line % 4 * 2 : CHUNKS == 4 ? line / 2 % 4 : line % 8;
    return (line * CHUNKS + (chunk ^ swizzle)) * 16;
  }

  // The offset of a sum of lines and chunks that share no bits is the XOR of their offsets. With the thread's own
  // part apart from the constant one, most of an address is worked out before the loop or is an immediate.
  __device__ __forceinline__ char* at(u32 own, u32 constant) const {
    return cells + (own ^ (constant & 0x70)) + (constant & ~0x70u);
  }

  template <u32 THREADS, typename Copy>
  __device__ __forceinline__ void fill(idx side, idx depth, Copy copy) const {
#pragma unroll
    for (u32 i = 0; i < BYTES / 16 / THREADS; ++i) {
      const u32 line = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS, first = i * (THREADS / CHUNKS);
      const idx across = first + line, along = chunk * VECTOR;
      copy(at(offset(line, chunk), offset(first, 0)), side + (ALONG_DEPTH ? across : along), depth + (ALONG_DEPTH ? along : across));
    }
  }

  // Where this lane's sum number `i` lies along the warp's side.
  static __device__ __forceinline__ u32 place(u32 i) {
    const u32 lane = LEFT ? threadIdx.x % 32 / 4 : threadIdx.x % 4;
    const u32 run = KIND != FLOAT32 ? (LEFT ? 1 : 2) : ALONG_DEPTH ? 1 : 4;
    return (i / run * LANES + lane) * run + i % run;
  }

  // For plain multiply-adds: this lane's values at four steps of the depth.
  template <u32 COUNT>
  __device__ __forceinline__ void read(f32 (&values)[COUNT][4], u32 side, u32 depth) const {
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
  __device__ __forceinline__ void read(u32 (&quarters)[4], u32 side, u32 first, u32 depth) const {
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

// A block's ROWS x COLUMNS of the result, of which each warp takes WARP_ROWS x WARP_COLUMNS.
template <Arithmetic KIND, u32 ROWS, u32 COLUMNS, u32 DEPTH, u32 WARP_ROWS, u32 WARP_COLUMNS, u32 STAGES,
          bool LEFT_ALONG_DEPTH, bool RIGHT_ALONG_DEPTH>
struct Tile {
  typedef Stage<KIND, ROWS, DEPTH, LEFT_ALONG_DEPTH, true> Left;
  typedef Stage<KIND, COLUMNS, DEPTH, RIGHT_ALONG_DEPTH, false> Right;
  static constexpr u32 ACROSS = COLUMNS / WARP_COLUMNS, THREADS = ROWS / WARP_ROWS * ACROSS * 32;
  static constexpr u32 TM = WARP_ROWS / 8, TN = WARP_COLUMNS / 4, STAGE_BYTES = Left::BYTES + Right::BYTES;

  static_assert(STAGES >= 2, "one stage is multiplied while another arrives");

  char* const shared;
  const idx m0, n0;
  const u32 row = threadIdx.x / 32 / ACROSS * WARP_ROWS, column = threadIdx.x / 32 % ACROSS * WARP_COLUMNS;
  f32 sum[TM][TN] = {};

  __device__ __forceinline__ void multiply(const Left left, const Right right) {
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

  // Sum over [start, stop). While one stage is multiplied, the next STAGES - 1 are on their way.
  // The two loaders are given (cell, place along the side, place along the depth), and call copy_chunk.
  template <typename CopyLeft, typename CopyRight>
  __device__ __forceinline__ void accumulate(idx start, idx stop, CopyLeft copy_left, CopyRight copy_right) {
    const auto fetch = [&](u32 stage, idx depth) {
      if (depth < stop) {
        Left{shared + stage * STAGE_BYTES}.template fill<THREADS>(m0, depth, copy_left);
        Right{shared + stage * STAGE_BYTES + Left::BYTES}.template fill<THREADS>(n0, depth, copy_right);
      }
      close_copies();
    };
#pragma unroll 1
    for (u32 stage = 0; stage < STAGES - 1; ++stage) fetch(stage, start + stage * DEPTH);
    u32 ready = 0, spent = STAGES - 1;
#pragma unroll 1
    for (idx depth = start; depth < stop; depth += DEPTH) {
      await_copies<STAGES - 2>();  // its barrier also says that every warp is done with the spent stage
      fetch(spent, depth + (STAGES - 1) * DEPTH);
      multiply(Left{shared + ready * STAGE_BYTES}, Right{shared + ready * STAGE_BYTES + Left::BYTES});
      spent = ready, ready = ready == STAGES - 1 ? 0 : ready + 1;
    }
    await_copies<0>();
  }

  // Hand each warp's sums to `finish`, 32 rows at a time. They pass through shared memory, so that
  // the lanes can take them in the order that suits the result.
  template <u32 PITCH, typename Finish>
  __device__ __forceinline__ void drain(Finish finish) {
    f32(*const sums)[PITCH] = (f32(*)[PITCH])shared + threadIdx.x / 32 * 32;
#pragma unroll
    for (u32 first = 0; first < TM; first += 4) {
#pragma unroll
      for (u32 i = 0; i < 4; ++i)
#pragma unroll
        for (u32 j = 0; j < TN; ++j) sums[Left::place(i)][Right::place(j)] = sum[first + i][j];
      __syncwarp();
      finish(sums, m0 + (idx)(row + first * 8), n0 + (idx)column);
      __syncwarp();
    }
  }
};
