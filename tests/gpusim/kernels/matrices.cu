// mma, ldmatrix, stmatrix and cp.async.
// A PLANTED kernel is correct when `bug` is 0, and has one fault when it is 1.
#define KERNEL extern "C" __global__ void
#define PLANTED(name) KERNEL name(int* data, int bug)
#define ME threadIdx.x

__device__ unsigned in_shared(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Each array holds one register of all 32 lanes after another.
#define MMA(name, form, operands)                                                                           \
  KERNEL name(float* d, const unsigned* a, const unsigned* b) {                                             \
    asm("mma.sync.aligned." form ".f32 {%0, %1, %2, %3}, " operands ", {%0, %1, %2, %3};"                   \
        : "+f"(d[ME]), "+f"(d[32 + ME]), "+f"(d[64 + ME]), "+f"(d[96 + ME])                                 \
        : "r"(a[ME]), "r"(a[32 + ME]), "r"(a[64 + ME]), "r"(a[96 + ME]), "r"(b[ME]), "r"(b[32 + ME]));      \
  }
#define SHALLOW "{%4, %5}, {%8}"
#define DEEP "{%4, %5, %6, %7}, {%8, %9}"
MMA(mma_tf32_4, "m16n8k4.row.col.f32.tf32.tf32", SHALLOW)
MMA(mma_tf32_8, "m16n8k8.row.col.f32.tf32.tf32", DEEP)
MMA(mma_bf16_8, "m16n8k8.row.col.f32.bf16.bf16", SHALLOW)
MMA(mma_bf16_16, "m16n8k16.row.col.f32.bf16.bf16", DEEP)
MMA(mma_f16_8, "m16n8k8.row.col.f32.f16.f16", SHALLOW)
MMA(mma_f16_16, "m16n8k16.row.col.f32.f16.f16", DEEP)

#define LDMATRIX(name, form, results, address)                                       \
  KERNEL name(unsigned* out, const int4* rows, const int* chosen) {                  \
    __shared__ int4 staged[32];                                                      \
    staged[ME] = rows[ME];                                                           \
    __syncwarp();                                                                    \
    unsigned r[4] = {};                                                              \
    asm volatile("ldmatrix.sync.aligned.m8n8." form ".b16 " results ", [%4];"        \
                 : "+r"(r[0]), "+r"(r[1]), "+r"(r[2]), "+r"(r[3])                    \
                 : address(staged + chosen[ME])                                      \
                 : "memory");                                                        \
    for (int i = 0; i < 4; ++i) out[32 * i + ME] = r[i];                             \
  }
#define SHARED(pointer) "r"(in_shared(pointer))
#define GENERIC(pointer) "l"(pointer)
LDMATRIX(ldmatrix_1, "x1.shared", "{%0}", SHARED)
LDMATRIX(ldmatrix_2, "x2.shared", "{%0, %1}", SHARED)
LDMATRIX(ldmatrix_4, "x4.shared", "{%0, %1, %2, %3}", SHARED)
LDMATRIX(ldmatrix_1_trans, "x1.trans.shared", "{%0}", SHARED)
LDMATRIX(ldmatrix_2_trans, "x2.trans", "{%0, %1}", GENERIC)
LDMATRIX(ldmatrix_4_trans, "x4.trans.shared::cta", "{%0, %1, %2, %3}", SHARED)

#define STMATRIX(name, form, values, address)                                        \
  KERNEL name(int4* rows, const unsigned* in, const int* chosen) {                   \
    __shared__ int4 staged[32];                                                      \
    staged[ME] = rows[ME];                                                           \
    __syncwarp();                                                                    \
    asm volatile("stmatrix.sync.aligned.m8n8." form ".b16 [%4], " values ";"         \
                 :                                                                   \
                 : "r"(in[ME]), "r"(in[32 + ME]), "r"(in[64 + ME]), "r"(in[96 + ME]), \
                   address(staged + chosen[ME])                                      \
                 : "memory");                                                        \
    __syncwarp();                                                                    \
    rows[ME] = staged[ME];                                                           \
  }
STMATRIX(stmatrix_1, "x1.shared", "{%0}", SHARED)
STMATRIX(stmatrix_2, "x2", "{%0, %1}", GENERIC)
STMATRIX(stmatrix_4, "x4.shared", "{%0, %1, %2, %3}", SHARED)
STMATRIX(stmatrix_1_trans, "x1.trans.shared", "{%0}", SHARED)
STMATRIX(stmatrix_2_trans, "x2.trans.shared", "{%0, %1}", SHARED)
STMATRIX(stmatrix_4_trans, "x4.trans.shared::cta", "{%0, %1, %2, %3}", SHARED)

KERNEL narrowed(unsigned* out, const float* in) {
  const int i = blockIdx.x * blockDim.x + ME;
  unsigned short single;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(out[4 * i]) : "f"(in[i]));
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(single) : "f"(in[i]));
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(out[4 * i + 2]) : "f"(in[i]), "f"(in[i ^ 1]));
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(out[4 * i + 3]) : "f"(in[i]));
  out[4 * i + 1] = single;
}

// Each thread copies into a 16-byte slot of 0xff. One whose size is 0 may get a wild address.
#define COPY(name, text)                                                                                 \
  KERNEL name(int4* out, const char* in, const long long* offsets, const int* sizes) {                   \
    __shared__ int4 staged[32];                                                                          \
    staged[ME] = {-1, -1, -1, -1};                                                                       \
    asm volatile("{ .reg .pred none; .reg .b64 policy; setp.eq.s32 none, %2, 0;"                         \
                 "createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"                              \
                 "cp.async." text "; cp.async.wait_all; }" ::"r"(in_shared(staged + ME)),                \
                 "l"(in + offsets[ME]), "r"(sizes[ME])                                                   \
                 : "memory");                                                                            \
    out[ME] = staged[ME];                                                                                \
  }
COPY(copy_4, "ca.shared.global [%0], [%1], 4")
COPY(copy_8, "ca.shared::cta.global.L2::128B [%0], [%1], 8")
COPY(copy_16, "cg.shared.global.L2::cache_hint [%0], [%1], 16, policy")
COPY(copy_sized_4, "ca.shared.global [%0], [%1], 4, %2")
COPY(copy_sized_8, "ca.shared.global [%0], [%1], 8, %2")
COPY(copy_sized_16, "cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2, policy")
COPY(copy_ignoring_16, "ca.shared.global [%0], [%1], 16, none")

template <int kBytes = 4>
__device__ void copy(void* to, const void* from, int size = kBytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(in_shared(to)), "l"(from), "n"(kBytes),
               "r"(size)
               : "memory");
}
__device__ void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
__device__ void wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

template <int kKeep>
__device__ void wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kKeep) : "memory");
}

__device__ int load_matrix(const void* row) {
  int r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];"
               : "=r"(r)
               : "r"(in_shared(row))
               : "memory");
  return r;
}

__device__ int product(int x) {
  float d[4] = {};
  asm volatile("mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %4}, {%4},"
               "{%0, %1, %2, %3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(x));
  return d[0];
}

// Reverses data through the far end of the dynamic shared memory.
KERNEL far_end(int* data, int words) {
  extern __shared__ int dynamic[];
  copy(&dynamic[words - 1 - ME], data + ME);
  wait_all();
  __syncthreads();
  data[ME] = dynamic[words - blockDim.x + ME];
}

KERNEL leaves_a_copy_behind(int* data) {
  __shared__ int staged[32];
  copy(staged + ME, data + ME);
}

#define STAGED __shared__ __align__(16) int staged[128]

PLANTED(skipped_mma) {
  int x = data[ME];
  if (ME < 64 - bug) x = product(x);
  data[ME] = x + 1;
}

PLANTED(mma_after_return) {
  if (ME >= 32 + bug) return;
  data[ME] = product(data[ME]);
}

PLANTED(skipped_ldmatrix) {
  STAGED;
  int x = 0;
  if (ME < 64 - bug) x = load_matrix(staged);
  data[ME] = x + 1;
}

PLANTED(misaligned_ldmatrix) {
  STAGED;
  data[ME] = load_matrix(staged + 4 * (ME % 8) + 2 * bug);
}

PLANTED(ldmatrix_past_end) {
  STAGED;
  data[ME] = load_matrix(staged + 4 * (24 + ME % 8 + bug));
}

PLANTED(ldmatrix_before_barrier) {
  STAGED;
  staged[ME] = data[ME];
  if (!bug) __syncthreads();
  data[ME] = load_matrix(staged + 4 * (ME % 8));
}

PLANTED(write_after_ldmatrix) {
  STAGED;
  data[ME] = load_matrix(staged + 4 * (ME % 8));
  if (!bug) __syncthreads();
  if (ME == 32) staged[31] = 1;
}

PLANTED(missing_wait) {
  STAGED;
  copy(staged + ME, data + ME);
  commit();
  if (!bug) wait<0>();
  __syncthreads();
  data[ME] = staged[ME];
}

PLANTED(ldmatrix_before_wait) {
  STAGED;
  if (ME == 40) copy(staged + 31, data);
  if (!bug) wait_all();
  __syncthreads();
  data[ME] = load_matrix(staged + 4 * (ME % 8));
}

PLANTED(missing_commit) {
  STAGED;
  copy(staged + ME, data + ME);
  if (!bug) commit();
  wait<0>();
  data[ME] = staged[ME];
}

PLANTED(wait_leaves_latest_group) {
  STAGED;
  for (int stage = 0; stage < 2; ++stage) {
    copy(staged + 64 * stage + ME, data + ME);
    commit();
  }
  wait<1>();
  const int seen = staged[64 * bug + ME];
  wait<0>();
  data[ME] = seen;
}

// An empty group counts, and only for the thread that commits it.
PLANTED(one_thread_commits_less) {
  STAGED;
  copy(staged + ME, data + ME);
  commit();
  if (ME < 64 - bug) commit();
  wait<1>();
  data[ME] = staged[ME];
}

PLANTED(barrier_before_wait) {
  STAGED;
  copy(staged + ME, data + ME);
  if (bug) __syncthreads();
  wait_all();
  if (!bug) __syncthreads();
  data[ME] = staged[ME % 32];
}

PLANTED(wait_without_syncwarp) {
  STAGED;
  copy(staged + ME, data + ME);
  wait_all();
  if (!bug) __syncwarp();
  data[ME] = staged[ME ^ 1];
}

PLANTED(copy_over_read) {
  STAGED;
  data[ME] = staged[ME | 32];
  if (!bug) __syncthreads();
  copy(staged + ME, data + ME);
  wait_all();
}

PLANTED(copy_over_copy) {
  STAGED;
  copy(staged + ME, data + ME);
  if (!bug) wait_all();
  copy(staged + ME, data + ME);
  wait_all();
}

PLANTED(copy_from_past_end) {
  STAGED;
  if (ME == 0) copy<16>(staged, data + 64, bug);
  wait_all();
}

PLANTED(copy_to_past_end) {
  STAGED;
  copy(staged + 64 + ME + bug, data + ME);
  wait_all();
}

PLANTED(copy_from_misaligned) {
  STAGED;
  if (ME == 0) copy<16>(staged, data + 2 * bug);
  wait_all();
}

PLANTED(copy_to_misaligned) {
  STAGED;
  if (ME == 0) copy<16>(staged + 2 * bug, data);
  wait_all();
}

PLANTED(copy_of_too_much) {
  STAGED;
  if (ME == 0) copy<8>(staged, data, 8 + bug);
  wait_all();
}
