// wgmma's rules. A PLANTED kernel is correct when `bug` is 0, and has one fault when it is 1.
// It has two warpgroups. Its tile holds ones, so that each wgmma adds 16 to every sum.
#define ME threadIdx.x

// nvcc -arch=sm_90a also embeds PTX for plain sm_90, which the driver must pass over.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define PTX(...) asm volatile(__VA_ARGS__)
#else
#define PTX(...) __trap()
#endif

constexpr unsigned kOnes = 0x3f803f80;  // two in bfloat16

__device__ unsigned in_shared(const void* pointer) { return __cvta_generic_to_shared(pointer); }
__device__ void fence() { PTX("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ void commit() { PTX("wgmma.commit_group.sync.aligned;" ::: "memory"); }
__device__ void proxy_fence() { PTX("fence.proxy.async;" ::: "memory"); }
template <int kKeep>
__device__ void wait() { PTX("wgmma.wait_group.sync.aligned %0;" ::"n"(kKeep) : "memory"); }

// 64 rows of 32 bytes, which serve as A and as B. Each thread has 8 bytes.
struct Work {
  uint2* tile;
  const uint2* ones;  // in global memory
  float d[8] = {};
  unsigned a = kOnes;

  __device__ unsigned long long descriptor(int rows = 0) const {
    return in_shared(tile + 4 * rows) >> 4 | 16ull << 32 | 3ull << 62;
  }
  __device__ void store(int at = ME) {
    PTX("st.shared.v2.u32 [%0], {%1, %1};" ::"r"(in_shared(tile + at)), "r"(kOnes) : "memory");
  }
  __device__ void copy() {
    PTX("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(in_shared(tile + ME)), "l"(ones) : "memory");
  }
  __device__ void wait_for_copy() { PTX("cp.async.wait_all;" ::: "memory"); }
  __device__ void fill() { store(), proxy_fence(), __syncthreads(); }

  __device__ void multiply(int b_rows = 0, int first = 0) {
    PTX("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
        : "+f"(d[first]), "+f"(d[first + 1]), "+f"(d[first + 2]), "+f"(d[first + 3])
        : "l"(descriptor()), "l"(descriptor(b_rows)));
  }
  __device__ void multiply_wider() {
    PTX("wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7}, %8, %8, 1, 1, 1, 0, 0;"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7])
        : "l"(descriptor()));
  }
  __device__ void multiply_from_registers() {
    PTX("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 "
        "{%0, %1, %2, %3}, {%4, %4, %4, %4}, %5, 1, 1, 1, 0;"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+r"(a)
        : "l"(descriptor()));
  }
  __device__ void start() { fence(), multiply(), commit(); }
  __device__ void finish() { commit(), wait<0>(); }
  __device__ void product() { start(), wait<0>(); }

  // These keep their place among the instructions above, and change no value.
  __device__ void update_sum() { PTX("add.f32 %0, %0, 0f00000000;" : "+f"(d[0])); }
  __device__ void read_sum() { PTX("{ .reg .f32 t; neg.f32 t, %0; }" : "+f"(d[0])); }
  __device__ void read_copy_of_sum() { PTX("{ .reg .f32 t; mov.f32 t, %0; neg.f32 t, t; }" : "+f"(d[0])); }
  __device__ void update_a() { PTX("or.b32 %0, %0, 0;" : "+r"(a)); }
};

template <void (*kBody)(Work&, bool), bool kBug>
__device__ void run(float* out, const uint2* ones) {
  __shared__ __align__(256) uint2 tile[256];
  Work w = {tile, ones};
  kBody(w, kBug);
  PTX("" : "+f"(w.d[0])::"memory");
  out[ME] = w.d[0];
}

#define PLANTED(name)                                                       \
  __device__ __forceinline__ void name##_body(Work& w, bool bug);           \
  extern "C" __global__ void name(float* out, const uint2* ones, int bug) { \
    if (bug) run<name##_body, true>(out, ones);                             \
    else run<name##_body, false>(out, ones);                                \
  }                                                                         \
  __device__ __forceinline__ void name##_body(Work& w, bool bug)

// Who takes part

PLANTED(warp_skips_product) {
  w.fill(), fence();
  if (!bug || ME / 32 != 6) w.multiply();
  w.finish();
}

PLANTED(lane_skips_fence) {
  w.fill();
  if (!bug || ME != 37) fence();
  w.multiply(), w.finish();
}

PLANTED(warp_skips_wait) {
  w.fill(), w.start();
  if (!bug || ME >= 32) wait<0>();
  __syncthreads();
}

PLANTED(descriptors_differ) { w.fill(), fence(), w.multiply(8 * (bug ? ME / 32 : ME / 128)), w.finish(); }

// Registers

PLANTED(no_first_fence) {
  w.fill();
  if (!bug) fence();
  w.multiply(), w.finish();
}

PLANTED(sum_read_before_wait) {
  w.fill(), w.start();
  if (!bug) wait<0>();
}

PLANTED(copy_of_sum_read_before_wait) {
  w.fill(), w.start();
  if (bug) w.read_copy_of_sum();
  wait<0>(), w.read_copy_of_sum();
}

PLANTED(sum_zeroed_before_wait) {
  w.fill(), w.start();
  if (!bug) wait<0>();
  PTX("mov.f32 %0, 0f00000000;" : "+f"(w.d[0]));
  wait<0>(), w.product();
}

PLANTED(no_commit) {
  w.fill(), fence(), w.multiply();
  if (!bug) commit();
  wait<0>();
}

PLANTED(wait_leaves_latest_group) {
  w.fill(), fence(), w.multiply(0, bug ? 4 : 0), commit(), w.multiply(0, bug ? 0 : 4), commit();
  wait<1>(), w.read_sum(), wait<0>();
}

PLANTED(other_shape_before_wait) {
  w.fill(), w.start();
  if (!bug) wait<0>();
  fence(), w.multiply_wider(), w.finish();
}

PLANTED(other_shape_without_fence) {
  w.fill(), w.product();
  if (bug) w.multiply_wider();
  else w.multiply();
  w.finish();
}

PLANTED(sum_written_after_fence) {
  w.fill(), fence(), w.update_sum();
  if (!bug) fence();
  w.multiply(), w.finish();
}

PLANTED(sum_read_after_fence) {
  w.fill(), w.product(), w.read_sum();
  if (!bug) fence();
  w.multiply(), w.finish();
}

PLANTED(a_written_after_fence) {
  w.fill(), fence(), w.update_a();
  if (!bug) fence();
  w.multiply_from_registers(), w.finish();
}

PLANTED(a_written_before_wait) {
  w.fill(), fence(), w.multiply_from_registers(), commit();
  if (!bug) wait<0>();
  w.update_a(), wait<0>();
}

// Writing what a wgmma reads

PLANTED(store_before_wait) {
  w.fill();
  if (ME < 128) w.start();
  if (!bug) wait<0>();
  if (ME < 128) w.store();
  wait<0>();
  if (ME >= 128) w.d[0] = 16;
}

PLANTED(copy_before_wait) {
  w.fill(), w.start();
  if (!bug) wait<0>();
  __syncthreads(), w.copy(), wait<0>();
}

PLANTED(store_without_barrier) {
  w.fill(), w.product();
  if (!bug) __syncthreads();
  w.store();
}

PLANTED(barrier_before_wait) {
  w.fill(), w.start();
  if (!bug) wait<0>();
  __syncthreads(), wait<0>(), w.store();
}

// Reading what a thread wrote

PLANTED(product_before_barrier) {
  w.store(), proxy_fence();
  if (!bug) __syncthreads();
  w.product();
}

PLANTED(product_before_copy_is_done) {
  w.copy();
  if (!bug) w.wait_for_copy();
  __syncthreads(), proxy_fence(), w.product();
}

// A warp may write its own rows of A, and then needs no barrier for them. B is rows 0 to 7.
PLANTED(own_rows_without_syncwarp) {
  w.fill();
  if (ME >= 128) {
    w.d[0] = 16;
    return;
  }
  if (ME >= 32) w.store(ME / 32 * 64 + ME % 32);
  proxy_fence();
  if (!bug) __syncwarp();
  w.product();
}

PLANTED(no_proxy_fence_after_store) {
  w.store();
  if (!bug) proxy_fence();
  __syncthreads(), w.product();
}

PLANTED(no_proxy_fence_after_copy) {
  w.copy(), w.wait_for_copy(), __syncthreads();
  if (!bug) proxy_fence();
  w.product();
}

PLANTED(proxy_fence_before_copy_is_done) {
  w.copy(), proxy_fence(), w.wait_for_copy();
  if (!bug) proxy_fence();
  __syncthreads(), w.product();
}

PLANTED(one_writer_skips_proxy_fence) {
  w.store();
  if (!bug || ME != 201) proxy_fence();
  __syncthreads(), w.product();
}

PLANTED(one_proxy_fence_without_second_barrier) {
  w.store(), __syncthreads();
  if (ME == 0) proxy_fence();
  if (!bug) __syncthreads();
  w.product();
}

PLANTED(proxy_fence_for_global_memory) {
  w.store();
  if (bug) PTX("fence.proxy.async.global;" ::: "memory");
  else PTX("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads(), w.product();
}

PLANTED(descriptor_past_end) { w.fill(), fence(), w.multiply(bug ? 64 : 56), w.finish(); }

// A loop as nvcc unrolls it, with a product always under way, on memory whose address the kernel rounds up.
extern "C" __global__ void pipelined(float* out, const uint2* ones, int steps) {
  extern __shared__ __align__(16) char dynamic[];
  uint2* const stages = reinterpret_cast<uint2*>(dynamic + -in_shared(dynamic) % 1024);
  Work w = {stages, ones};
  for (int step = 0; step < steps; ++step) {
    w.tile = stages + step % 3 * 256;
    w.copy(), w.wait_for_copy(), proxy_fence(), __syncthreads();
    w.start(), wait<1>();
  }
  wait<0>();
  PTX("" : "+f"(w.d[0])::"memory");
  out[ME] = w.d[0];
}
