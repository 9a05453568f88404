// Stand-ins for the libraries' routines, one thread an output, with the faults that gpu_routines.py lists.
enum { NONE, DROPS_A_TERM, LEAVES_A_CELL, LOSES_NAN, SPREADS_NAN, ROUNDS_TO_TF32 };

#define EACH(i, count) for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += gridDim.x * blockDim.x)
#define COMMON const float *left, const float *right, float *result, const float *bias, char *workspace, int has_bias, int fault

__device__ float finished(float sum, float bias, int fault) {
  return (fault == LOSES_NAN ? fmaxf(sum, -3e38f) : sum) + bias;
}

extern "C" __global__ void gemm(COMMON, int batch, int rows, int columns, int depth, int lb, int lr, int ld, int rb,
                                int rd, int rc, int bfloat16) {
  const auto read = [&](const float* p, int at) {
    const unsigned bits = bfloat16 ? ((const unsigned short*)p)[at] << 16 : __float_as_uint(p[at]);
    return __uint_as_float(fault == ROUNDS_TO_TF32 ? bits + 0x1000 & 0xffffe000 : bits);
  };
  workspace[63] = 1;
  EACH(i, batch * rows * columns) {
    const int b = i / columns / rows, r = i / columns % rows, c = i % columns;
    float sum = fault == SPREADS_NAN ? 0 * read(left, 0) : 0;
    for (int d = fault == DROPS_A_TERM; d < depth; ++d) sum += read(left, b * lb + r * lr + d * ld) * read(right, b * rb + d * rd + c * rc);
    if (fault != LEAVES_A_CELL || i != 5) result[i] = finished(sum, has_bias ? bias[c] : 0, fault);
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
        if (kind == 0) sum += left[x] * right[w];
        if (kind == 1 && x == i) sum += left[w] * right[y];
        if (kind == 2 && w == i) sum += left[x] * right[y];
      }
    result[i] = finished(sum, has_bias ? bias[i % F] : 0, fault);
  }
}
