// A short sum of float32 terms, as two floats: the second gathers what the first rounded off (Knuth's two-sum).
// It is about as exact as float64, which most cards do at 1/64 of the speed. It overflows as float32 does, so a
// run whose sum is not finite is taken again in float64.
struct Compensated {
  f32 high = 0, low = 0;

  __device__ __forceinline__ void add(f32 x) {
    const f32 sum = high + x, taken = sum - high;
    low += (high - (sum - taken)) + (x - taken);
    high = sum;
  }
  __device__ __forceinline__ void add(f32 a, f32 b) {
    const f32 product = a * b;
    add(product);
    low += fmaf(a, b, -product);
  }
  __device__ __forceinline__ bool is_finite() const { return fabsf(high + low) < INFINITY; }
  __device__ __forceinline__ f64 value() const { return (f64)high + low; }
};
