// The tile core's first layer: operands on their way from global memory into a stage of shared memory.
// They go in chunks of 16 bytes. The other layers are tile_mma.cuh, tile_loop.cuh and tile_epilogue.cuh.
enum Arithmetic { FLOAT32, TF32, BFLOAT16, FLOAT16 };
#define METHOD __device__ __forceinline__

extern __shared__ __align__(16) char tile_memory[];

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
// Hopper's warpgroups read through another path to shared memory, for which they need a fence.
template <int PENDING, bool FOR_WARPGROUPS = false>
INLINE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
  if constexpr (FOR_WARPGROUPS) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
  __syncthreads();
}

// SIDE x DEPTH elements of one operand. Its lines run the way that the operand does in global memory.
template <Arithmetic KIND_, u32 SIDE_, u32 DEPTH_, bool ALONG_DEPTH_>
struct Stage {
  static constexpr Arithmetic KIND = KIND_;
  static constexpr bool ALONG_DEPTH = ALONG_DEPTH_;
  static constexpr u32 SIDE = SIDE_, DEPTH = DEPTH_, VECTOR = KIND >= BFLOAT16 ? 8 : 4;
  static constexpr u32 CHUNKS = (ALONG_DEPTH ? DEPTH : SIDE) / VECTOR, BYTES = SIDE * DEPTH / VECTOR * 16;
  static constexpr u32 LINES = ALONG_DEPTH ? SIDE : DEPTH, PANEL = VECTOR == 8 ? MIN(CHUNKS, 8) : CHUNKS;
  char* cells;

  // Each line's chunks are permuted, so that the lines which are read together lie in different banks.
  // Long lines of halves are cut into panels of 128 bytes, which is the layout that warpgroups' descriptors name.
  static METHOD u32 offset(u32 line, u32 chunk) {
    const u32 swizzle = !ALONG_DEPTH && VECTOR == 4 ? line % 4 * 2 : CHUNKS == 4 ? line / 2 % 4 : line % 8;
    return ((chunk / PANEL * LINES + line) * PANEL + (chunk % PANEL ^ swizzle)) * 16;
  }

  // The offset of a sum of lines and chunks that share no bits is the XOR of their offsets. With the thread's own
  // part apart from the constant one, most of an address is worked out before the loop or is an immediate.
  METHOD char* at(u32 own, u32 constant) const { return cells + (own ^ (constant & 0x70)) + (constant & ~0x70u); }

  // For a factor that the block has computed itself.
  METHOD void set(u32 line, u32 along, f32 value) const {
    char* const chunk = cells + offset(line, along / VECTOR);
    if constexpr (VECTOR == 4) ((f32*)chunk)[along % 4] = value;
    else ((u16*)chunk)[along % 8] = KIND == BFLOAT16 ? to_bfloat16(value) : to_float16(value);
  }

  // `copy` is given (cell, place along the side, place along the depth), and calls copy_chunk.
  template <u32 THREADS, typename Copy>
  METHOD void fill(idx side, idx depth, Copy copy) const {
    static_assert(BYTES / 16 % THREADS == 0, "each thread copies equally many chunks");
#pragma unroll
    for (u32 i = 0; i < BYTES / 16 / THREADS; ++i) {
      const u32 line = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS, first = i * (THREADS / CHUNKS);
      const idx across = first + line, along = chunk * VECTOR;
      copy(at(offset(line, chunk), offset(first, 0)), side + (ALONG_DEPTH ? across : along), depth + (ALONG_DEPTH ? along : across));
    }
  }
};
