// What a scan carries for a run of neighbouring terms. `a.then(b)` joins two runs, and is associative.
// Integers are unsigned here, so that they wrap.
template <typename T>
struct Sum {
  T total;
  INLINE Sum none() { return {0}; }
  INLINE Sum of(T term) { return {term}; }
  __device__ Sum then(Sum later) const { return {total + later.total}; }
  __device__ T result() const { return total; }
};

// The sum since the last term that began a segment.
template <typename T>
struct alignas(16) SegmentSum {
  T total;
  u32 begins;
  INLINE SegmentSum none() { return {0, false}; }
  INLINE SegmentSum of(T term, bool begins) { return {term, begins}; }
  __device__ SegmentSum then(SegmentSum later) const {
    return {later.begins ? later.total : total + later.total, begins | later.begins};
  }
  __device__ T result() const { return total; }
};

template <typename T>
struct Product {
  T total;
  INLINE Product none() { return {1}; }
  INLINE Product of(T term) { return {term}; }
  __device__ Product then(Product later) const { return {total * later.total}; }
  __device__ T result() const { return total; }
};

// The exponent is kept apart. A run from the middle of a line can overflow where no product from its start
// does, and after a zero that would give NaN.
template <>
struct alignas(16) Product<f64> {
  f64 fraction;
  i64 exponent;
  INLINE Product none() { return {1, 0}; }
  INLINE Product of(f64 term, i64 scale = 0) {
    int exponent;
    const f64 fraction = frexp(term, &exponent);
    return {fraction, scale + exponent};
  }
  __device__ Product then(Product later) const { return of(fraction * later.fraction, exponent + later.exponent); }
  __device__ f64 result() const { return ldexp(fraction, (int)max(-2000ll, min(exponent, 2000ll))); }
};

template <typename Run>
INLINE Run shuffle_up(Run run, int gap) {
  u32 words[sizeof(Run) / 4];
  memcpy(words, &run, sizeof run);
  for (u32& word : words) word = __shfl_up_sync(0xffffffff, word, gap);
  memcpy(&run, words, sizeof run);
  return run;
}

template <typename Run>
struct Scanned { Run before, whole; };

// Each thread has a run, in the threads' order. It gets those before its own joined, and all of them joined.
// The block is up to 8 whole warps along x. Every thread must call this, and it is a barrier.
template <typename Run>
INLINE Scanned<Run> block_scan(Run run) {
  __shared__ Run of_warp[8];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  for (int gap = 1; gap < 32; gap *= 2) {
    const Run earlier = shuffle_up(run, gap);
    if (lane >= gap) run = earlier.then(run);
  }
  if (lane == 31) of_warp[warp] = run;
  const Run in_warp = shuffle_up(run, 1);
  __syncthreads();
  Run before = Run::none(), whole = Run::none();
  for (int other = 0; other < blockDim.x / 32; ++other) {
    if (other == warp) before = whole;
    whole = whole.then(of_warp[other]);
  }
  __syncthreads();
  return {lane > 0 ? before.then(in_warp) : before, whole};
}
