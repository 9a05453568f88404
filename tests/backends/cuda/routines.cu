// Stand-ins for the libraries' routines, one thread an output, with the faults that gpu_routines.py lists.
enum { NONE, DROPS_A_TERM, LEAVES_A_CELL, LOSES_NAN, SPREADS_NAN, ROUNDS_TO_TF32 };
enum { FLOAT32, BFLOAT16, FLOAT16 };

#define EACH(i, count) for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += gridDim.x * blockDim.x)
#define COMMON \
  const void *left, const void *right, void *result, const float *bias, char *workspace, int has_bias, int fault, int dtype, int result_dtype

__device__ float load(const void* p, int at, int dtype) {
  if (dtype == FLOAT32) return ((const float*)p)[at];
  const unsigned short bits = ((const unsigned short*)p)[at];
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return dtype == FLOAT16 ? value : __uint_as_float((unsigned)bits << 16);
}

__device__ void store(void* p, int at, int dtype, float sum, float bias, int fault) {
  const float value = (fault == LOSES_NAN ? fmaxf(sum, -3e38f) : sum) + bias;
  const unsigned wide = __float_as_uint(value);
  unsigned short bits = value != value ? 0x7fc0 : wide + 0x7fff + (wide >> 16 & 1) >> 16;
  if (dtype == FLOAT16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  if (dtype == FLOAT32) ((float*)p)[at] = value;
  else ((unsigned short*)p)[at] = bits;
}

extern "C" __global__ void gemm(COMMON, int batch, int rows, int columns, int depth, int lb, int lr, int ld, int rb,
                                int rd, int rc) {
  const auto read = [&](const void* p, int at) {
    const unsigned bits = __float_as_uint(load(p, at, dtype));
    return __uint_as_float(fault == ROUNDS_TO_TF32 ? bits + 0x1000 & 0xffffe000 : bits);
  };
  workspace[63] = 1;
  EACH(i, batch * rows * columns) {
    const int b = i / columns / rows, r = i / columns % rows, c = i % columns;
    float sum = fault == SPREADS_NAN ? 0 * read(left, 0) : 0;
    for (int d = fault == DROPS_A_TERM; d < depth; ++d) sum += read(left, b * lb + r * lr + d * ld) * read(right, b * rb + d * rd + c * rc);
    if (fault != LEAVES_A_CELL || i != 5) store(result, i, result_dtype, sum, has_bias ? bias[c] : 0, fault);
  }
}

// Every term of the trilinear form is visited, and goes to the output that this thread owns, or to none.
extern "C" __global__ void convolution(COMMON, int kind, int N, int C, int H, int W, int F, int G, int R, int S, int P,
                                       int Q, int sy, int sx, int dy, int dx, int py, int px, int groups) {
  EACH(i, kind == 0 ? N * P * Q * F : kind == 1 ? N * H * W * C : F * R * S * G) {
    float sum = 0;
    for (int y = kind == 0 ? i : 0; y < (kind == 0 ? i + 1 : N * P * Q * F); ++y)
      for (int tap = kind == 2 ? i % (R * S * G) : 0; tap < (kind == 2 ? i % (R * S * G) + 1 : R * S * G); ++tap) {
        const int f = y % F, row = y / F / Q % P * sy + tap / G / S * dy - py, column = y / F % Q * sx + tap / G % S * dx - px;
        if (row < 0 || row >= H || column < 0 || column >= W) continue;
        const int x = ((y / F / Q / P * H + row) * W + column) * C + f / (F / groups) * G + tap % G, w = f * R * S * G + tap;
        if (kind == 0) sum += load(left, x, dtype) * load(right, w, dtype);
        if (kind == 1 && x == i) sum += load(left, w, dtype) * load(right, y, dtype);
        if (kind == 2 && w == i) sum += load(left, x, dtype) * load(right, y, dtype);
      }
    store(result, i, result_dtype, sum, has_bias ? bias[i % F] : 0, fault);
  }
}
