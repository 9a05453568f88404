// Each kernel makes the requests in its name. A lane's offset is in bytes; -1 keeps it out.
struct Offsets {
  int of[32];
};

#define REQUEST(name, text)                                                                             \
  extern "C" __global__ void name(char* memory, const __grid_constant__ Offsets offsets) {              \
    __shared__ __align__(16) char staged[8192];                                                         \
    const int offset = offsets.of[threadIdx.x];                                                         \
    if (offset < 0) return;                                                                             \
    asm volatile("{ .reg .b32 r<4>; " text "; }" ::"l"(memory + offset),                                \
                 "r"(unsigned(__cvta_generic_to_shared(staged + offset))), "l"(staged + offset),        \
                 "r"(threadIdx.x % 2 * 4)                                                               \
                 : "memory");                                                                           \
  }

REQUEST(load_1, "ld.global.u8 r0, [%0]")
REQUEST(load_4, "ld.global.u32 r0, [%0]")
REQUEST(load_16, "ld.v4.u32 {r0, r1, r2, r3}, [%0]")
REQUEST(store_4, "st.global.u32 [%0], 1")
REQUEST(store_16, "st.global.v4.u32 [%0], {1, 2, 3, 4}")
REQUEST(atomic_4, "red.global.add.u32 [%0], 1")
REQUEST(bytes_and_words, "ld.global.u8 r0, [%0+1]; ld.global.u32 r1, [%0]; st.global.u8 [%0+2], r0")
REQUEST(copy_4, "cp.async.ca.shared.global [%1], [%0], 4")
REQUEST(copy_16, "cp.async.cg.shared.global [%1], [%0], 16")
REQUEST(copy_odd_lanes_4_of_16, "cp.async.cg.shared.global [%1], [%0], 16, %3")
REQUEST(shared_1, "ld.shared.u8 r0, [%1]")
REQUEST(shared_4, "ld.shared.u32 r0, [%1]")
REQUEST(shared_8, "ld.shared.v2.u32 {r0, r1}, [%1]")
REQUEST(shared_16, "ld.shared.v4.u32 {r0, r1, r2, r3}, [%1]")
REQUEST(shared_store_4, "st.shared.u32 [%1], 1")
REQUEST(shared_generic_4, "ld.u32 r0, [%2]")
REQUEST(ldmatrix_1, "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {r0}, [%1]")
REQUEST(ldmatrix_4, "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {r0, r1, r2, r3}, [%1]")
