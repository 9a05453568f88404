INLINE REAL F(from_bits)(BITS bits) { return ((union { BITS i; REAL f; }){.i = bits}).f; }
INLINE BITS F(to_bits)(REAL x) { return ((union { REAL f; BITS i; }){.f = x}).i; }
// Adding this rounds to a whole number, and leaves that in the low bits.
INLINE REAL F(rounder)(int bias) { return (REAL)1.5 * ((BITS)1 << DIGITS) + bias; }
INLINE REAL F(clamped)(REAL x, REAL low, REAL high) { return x = x > high ? high : x, x < low ? low : x; }

// What rounding a * b lost.
INLINE REAL F(product_error)(REAL a, REAL b) {
#ifdef FP_FAST_FMAF
  return MADD(a, b, -(a * b));
#else
  const BITS upper = ~(BITS)0 << (DIGITS / 2 + 1);
  const REAL a1 = F(from_bits)(F(to_bits)(a) & upper), b1 = F(from_bits)(F(to_bits)(b) & upper);
  return a1 * b1 - a * b + a1 * (b - b1) + (a - a1) * b1 + (a - a1) * (b - b1);
#endif
}

// x + low = n ln 2 + r, with |r| <= ln(2) / 2. The low bits of `power` are n + bias, and `small` is expm1(r).
// LN2_HIGH is short enough that its product with n is exact.
typedef struct { BITS power; REAL small; } F(Reduced);
INLINE F(Reduced) F(reduced)(REAL x, REAL low, int bias) {
  const REAL shifted = MADD(x, (REAL)1.4426950408889634, F(rounder)(bias)), n = shifted - F(rounder)(bias);
  const REAL r = MADD(n, -LN2_LOW, MADD(n, -LN2_HIGH, x)) - -low;
  return (F(Reduced)){F(to_bits)(shifted), MADD(F(expm1_series)(r), r * r, r)};
}

// With a bias of 2 * BIAS. The power of two comes in two halves, since it need not be a normal number itself.
INLINE REAL F(expanded)(F(Reduced) e) {
  const REAL half = F(from_bits)(e.power >> 1 << DIGITS);
  return MADD(e.small, half, half) * F(from_bits)((e.power - (e.power >> 1)) << DIGITS);
}

// exp(x + low) * 2^shift. Past the bounds, it is zero or infinite.
INLINE REAL F(scaled_exp)(REAL x, REAL low, int shift) {
  return F(expanded)(F(reduced)(F(clamped)(x, (REAL)(-0.6932 * (BIAS + DIGITS + 2)), (REAL)(0.7 * (BIAS + 2))), low, 2 * BIAS + shift));
}
INLINE REAL F(vector_exp)(REAL x) { return F(scaled_exp)(x, (REAL)-0.0, 0); }

// For x <= 0, as in a softmax. One bound and one scale will do.
INLINE REAL F(exp_negative)(REAL x) {
  const REAL least = (REAL)(-0.6932 * (BIAS + DIGITS + 2));
  const F(Reduced) e = F(reduced)(x < least ? least : x, (REAL)-0.0, BIAS + 64);
  const REAL scale = F(from_bits)(e.power << DIGITS);
  return MADD(e.small, scale, scale) * (REAL)0x1p-64;
}

INLINE REAL F(vector_exp2)(REAL x) {
  x = F(clamped)(x, -(BIAS + DIGITS + 2), BIAS + 2);
  const REAL shifted = x + F(rounder)(2 * BIAS), r = (x - (shifted - F(rounder)(2 * BIAS))) * (REAL)0.6931471805599453;
  return F(expanded)((F(Reduced)){F(to_bits)(shifted), MADD(F(expm1_series)(r), r * r, r)});
}

INLINE REAL F(vector_expm1)(REAL x) {
  const F(Reduced) e = F(reduced)(F(clamped)(x, -40, (REAL)(0.6932 * (BIAS + 1))), (REAL)-0.0, BIAS - 1);
  const REAL half = F(from_bits)(e.power << DIGITS), result = 2 * MADD(half, e.small, half - (REAL)0.5);
  return F(fabs)(x) < (REAL)0x1p-60 ? x : result;
}

// x = 2^n m, with m within a factor of sqrt(2) of 1. Then log(m) = 2 artanh(s), with s = (m - 1) / (m + 1).
typedef struct { REAL n, m; } F(Split);
INLINE F(Split) F(split)(REAL x) {
  const bool is_subnormal = x < F(from_bits)((BITS)1 << DIGITS);
  const BITS least = F(to_bits)((REAL)0.7071067811865476);
  const BITS bits = F(to_bits)(x * (is_subnormal ? (REAL)0x1p64 : 1)) + (F(to_bits)(1) - least);
  const REAL n = F(from_bits)(F(to_bits)(F(rounder)(0)) + (bits >> DIGITS)) - (is_subnormal ? F(rounder)(BIAS + 64) : F(rounder)(BIAS));
  return (F(Split)){n, F(from_bits)((bits & (((BITS)1 << DIGITS) - 1)) + least)};
}

// n * (high + low) + log(m) * factor
INLINE REAL F(logarithm)(REAL x, REAL high, REAL low, REAL factor) {
  const F(Split) a = F(split)(x);
  const REAL d = a.m - 1, s = d / (a.m + 1), z = s * s, near = MADD(s, MADD(z, F(log_series)(z), -d), d);  // 2 s = d - s d
  const REAL result = MADD(a.n, high, MADD(a.n, low, near * factor));
  const REAL not_positive = x == 0 ? -INFINITY : NAN, positive = x == INFINITY ? x : result;
  return x > 0 ? positive : not_positive;
}
INLINE REAL F(vector_log)(REAL x) { return F(logarithm)(x, LN2_HIGH, LN2_LOW, 1); }
INLINE REAL F(vector_log2)(REAL x) { return F(logarithm)(x, 1, 0, (REAL)1.4426950408889634); }
INLINE REAL F(vector_log10)(REAL x) { return F(logarithm)(x, LG2_HIGH, LG2_LOW, (REAL)0.4342944819032518); }

// The second term puts back what rounding 1 + x lost.
INLINE REAL F(vector_log1p)(REAL x) {
  const REAL u = 1 + x, lost = (x - (u - 1)) / u, result = F(vector_log)(u) + (lost == lost ? lost : 0);
  return u == 1 ? x : result;
}

// a^p for a > 0 and a finite p. The exponential magnifies the logarithm's error, so that needs further digits.
INLINE REAL F(positive_pow)(REAL a, REAL p) {
#if DIGITS < 52
  const Split x = split(a);
  const f64 s = (x.m - 1) / (x.m + 1), z = s * s;
  const f64 power = p * MADD(x.n, 0.6931471805599453, MADD(s, z * log_series(z), 2 * s));
  const f32 high = clamped(power, -200, 200);
  return scaled_expf(high, clampedf(power - high, -1e-5f, 1e-5f), 0);
#else
  const Split x = split(a);
  const f64 over = x.m - 1, under = x.m + 1, inverse = 1 / under, s = over * inverse, z = s * s;
  const f64 s_low = (over - s * under - product_error(s, under) - s * (x.m - (under - 1))) * inverse;
  const f64 cube = s * z, cube_low = product_error(s, z) + s * product_error(s, s), third = cube * (2.0 / 3);
  const f64 third_low = product_error(cube, 2.0 / 3) + cube_low * (2.0 / 3) + cube * 0x1.5555555555555p-55;
  const f64 rest = x.n * LN2_LOW + 2 * s_low * (1 + z) + third_low + cube * z * pow_series(z);
  const f64 whole = x.n * LN2_HIGH, first = whole + 2 * s, second = first + third;
  const f64 lost = (whole - first + 2 * s) + (first - second + third) + rest, high = second + lost, low = second - high + lost;
  p = clamped(p, -0x1p70, 0x1p70);
  return scaled_exp(p * high, clamped(product_error(p, high) + p * low, -1e-12, 1e-12), 0);
#endif
}

INLINE REAL F(vector_pow)(REAL x, REAL p) {
  const REAL a = F(fabs)(x), usual = F(positive_pow)(a, F(clamped)(p, (REAL)-0x1p70, (REAL)0x1p70));
  const REAL extreme = (a == 0) == (p < 0) ? INFINITY : 0, size = (a == 0) | (a == INFINITY) ? extreme : usual;
  const bool is_whole = F(rint)(p) == p, is_odd = is_whole & (F(rint)(p / 2) != p / 2);
  const bool is_undefined = ((x < 0) & (a < INFINITY) & !is_whole) | (x != x) | (p != p);
  const REAL result = is_undefined ? NAN : F(copysign)(size, is_odd ? x : 1);
  return (p == 0) | (x == 1) ? 1 : result;
}

INLINE REAL F(vector_sinh)(REAL x) {
  const REAL a = F(fabs)(x), half = F(scaled_exp)(a, (REAL)-0.0, -1), near = MADD(a * (a * a), F(sinh_series)(a * a), a);
  return F(copysign)(a < 1 ? near : half - (REAL)0.25 / half, x);
}

INLINE REAL F(vector_cosh)(REAL x) {
  const REAL half = F(scaled_exp)(F(fabs)(x), (REAL)-0.0, -1);
  return half + (REAL)0.25 / half;
}

// tanh(a) = e / (e + 2) with e = expm1(2a), which keeps its precision near zero.
INLINE REAL F(vector_tanh)(REAL x) {
  const REAL a = F(fabs)(x);
  const F(Reduced) r = F(reduced)(2 * (a > 20 ? 20 : a), (REAL)-0.0, BIAS);
  const REAL scale = F(from_bits)(r.power << DIGITS), e = MADD(scale, r.small, scale - 1);
  return F(copysign)(e / (e + 2), x);
}

// log1p(x) for a moderate a, and else log(2a), where x may have overflowed.
INLINE REAL F(area)(REAL a, REAL x) {
  return F(vector_log1p)(a > (REAL)0x1p60 ? a : x) + (a > (REAL)0x1p60 ? (REAL)0.6931471805599453 : 0);
}
INLINE REAL F(vector_asinh)(REAL x) {
  const REAL a = F(fabs)(x);
  return F(copysign)(F(area)(a, a + a * a / (1 + F(sqrt)(MADD(a, a, 1)))), x);
}
INLINE REAL F(vector_acosh)(REAL x) { return F(area)(x, x < 1 ? NAN : x - 1 + F(sqrt)((x - 1) * (x + 1))); }
INLINE REAL F(vector_atanh)(REAL x) {
  const REAL a = F(fabs)(x);
  return F(copysign)(F(vector_log1p)(a > 1 ? NAN : 2 * a / (1 - a)) / 2, x);
}

// Of a >= 0. One division serves both quotients, and a step of Newton's method mends the last.
INLINE REAL F(upper_tail)(REAL a) {
  a = a > ERFC_LAST ? ERFC_LAST : a;
  const REAL below = MADD(2, a, 1), both = 1 / (below * (a + ERFC_CENTRE)), inverse = both * (a + ERFC_CENTRE);
  const REAL rough = (a - ERFC_CENTRE) * below * both;
  const REAL t = MADD(MADD(-rough, a, MADD(rough + 1, -ERFC_CENTRE, a)), below * both, rough);
  const REAL p = F(erfc_series)(t), q = MADD(p, inverse, inverse);
  const F(Reduced) e = F(reduced)(-(a * a), -F(product_error)(a, a), BIAS + 64);
  const REAL scaled = MADD(MADD(q, -2 * a, 1) + (p - q), inverse, q) * F(from_bits)(e.power << DIGITS);
  return MADD(e.small, scaled, scaled) * (REAL)0x1p-64;
}

INLINE REAL F(vector_erfc)(REAL x) {
  const REAL tail = F(upper_tail)(F(fabs)(x));
  return x < 0 ? 2 - tail : tail;
}

INLINE REAL F(vector_erf)(REAL x) {
  const REAL a = F(fabs)(x), near = MADD(F(erf_series)(a * a), a, a);
#if DIGITS < 52  // a short fit to log(erfc) will do
  const f32 t = (a > 4 ? 4 : a) - 1, q = MADD(MADD(MADD(t, -0.0011504317f, 0.009026041f), t, -0.04102595f), t, -0.84322697f);
  const f32 tail = exp_negativef(MADD(MADD(q, t, -2.6389585f), t, -1.8496056f));
#else
  const f64 tail = upper_tail(a > 6 ? 6 : a);
#endif
  return F(copysign)(a < 1 ? near : 1 - tail, x);
}

// Halves go away from zero. What is added is the number just below a half.
INLINE REAL F(vector_round)(REAL x) { return F(trunc)(x + F(copysign)(F(from_bits)(F(to_bits)((REAL)0.5) - 1), x)); }
