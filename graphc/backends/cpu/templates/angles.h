// x = n pi / 2 + r, with |r| <= pi / 4, unless x is far. The parts of pi / 2 are so short that their products are exact.
typedef struct { BITS quadrant; REAL sine, cosine; } F(Angle);
INLINE bool F(is_far)(REAL x) { return F(fabs)(x) > (REAL)0x1p20; }
INLINE F(Angle) F(angle)(REAL x) {
  const f64 shifted = MADD((f64)x, 0.6366197723675814, rounder(0)), n = shifted - rounder(0), rest = MADD(n, -0x1.921fb544p0, x);
#if DIGITS < 52
  const f32 r = MADD(n, -0x1.0b4611a626331p-34, rest);
#else
  const f64 r = MADD(n, -0x1.b839a252049c1p-104, MADD(n, -0x1.3198a2ep-69, MADD(n, -0x1.0b4611a6p-34, rest)));
#endif
  const REAL z = r * r;
  return (F(Angle)){to_bits(shifted), F(copysign)(MADD(r * z, F(sin_series)(z), r), x == 0 ? x : r), MADD(z, F(cos_series)(z), 1)};
}

// The sine, some quadrants further on.
INLINE REAL F(turned)(F(Angle) a, int quadrants) {
  const BITS q = a.quadrant + quadrants, is_odd = -(q & 1), sign = q >> 1 << (8 * sizeof q - 1);
  return F(from_bits)(((F(to_bits)(a.cosine) & is_odd) | (F(to_bits)(a.sine) & ~is_odd)) ^ sign);
}
INLINE REAL F(near_sin)(REAL x) { return F(turned)(F(angle)(x), 0); }
INLINE REAL F(near_cos)(REAL x) { return F(turned)(F(angle)(x), 1); }
INLINE REAL F(near_tan)(REAL x) { return F(near_sin)(x) / F(near_cos)(x); }

// Exact, while the quotient is a whole number that fits. Rounding can make that one too large.
INLINE bool F(has_near_fmod)(REAL a, REAL b) { return (F(fabs)(a / b) < ((BITS)1 << (DIGITS - 1))) & (F(fabs)(b) < (REAL)0x1p100); }
INLINE REAL F(near_fmod)(REAL a, REAL b) {
  const REAL size = F(fabs)(b), whole = F(trunc)(F(fabs)(a / b));
  const REAL rest = F(fabs)(a) - whole * size - F(product_error)(whole, size);
  return F(copysign)(rest < 0 ? rest + size : rest, a);
}

// quadrants * pi / 2 + x
INLINE REAL F(after)(REAL quadrants, REAL x) { return MADD(quadrants, (REAL)1.5707963267948966, MADD(quadrants, HALF_PI_LOW, x)); }

// asin(a) up to a half, and from there on acos(a) / 2.
INLINE REAL F(small_asin)(REAL a) {
  const REAL z = a <= (REAL)0.5 ? a * a : (1 - a) / 2, root = F(sqrt)(z), s = a <= (REAL)0.5 ? a : root;
  return MADD(s * z, F(asin_series)(z), s);
}
INLINE REAL F(vector_asin)(REAL x) {
  const REAL a = F(fabs)(x), s = F(small_asin)(a), far = F(after)(1, -2 * s);
  return F(copysign)(a <= (REAL)0.5 ? s : far, x);
}
INLINE REAL F(vector_acos)(REAL x) {
  const REAL a = F(fabs)(x), s = F(copysign)(F(small_asin)(a), x), ends = x < 0 ? 2 : 0;
  return F(after)(a <= (REAL)0.5 ? 1 : ends, a <= (REAL)0.5 ? -s : 2 * s);
}

INLINE REAL F(vector_atan2)(REAL y, REAL x) {
  const REAL a = F(fabs)(y), b = F(fabs)(x), side = F(copysign)(1, x), ratio = (a > b ? b : a) / (a > b ? a : b);
  const REAL tie = a == 0 ? 0 : 1, t = a == b ? tie : ratio, small = side * MADD(t * (t * t), F(atan_series)(t * t), t);
  return F(copysign)(F(after)(a > b ? 1 : 1 - side, a > b ? -small : small), y);
}
INLINE REAL F(vector_atan)(REAL x) { return F(vector_atan2)(x, 1); }
