// Works out a call's launch arguments, grids and arena offsets, and checks its shapes and guards.
#include <limits.h>
#include <math.h>
#include <string.h>

#include "runtime.h"

// As in graph/tape.py, whose functions say what each means.
enum { CONSTANT, EQUAL, UNEQUAL, LESS, NOT_LESS, ADD, MULTIPLY, WRAPPING_ADD, WRAPPING_MULTIPLY, FLOOR_DIVIDE, MINIMUM,
       MAXIMUM, BELOW, GCD, DIVISOR_UP_TO, TIMES_FLOAT };

static bool evaluate(i64 opcode, i64 a, i64 b, i64* result) {
  switch (opcode) {
    case EQUAL: return *result = a == b;
    case UNEQUAL: return *result = a != b;
    case LESS: return *result = a < b;
    case NOT_LESS: return *result = a >= b;
    case ADD: return !__builtin_add_overflow(a, b, result);
    case MULTIPLY: return !__builtin_mul_overflow(a, b, result);
    case WRAPPING_ADD: *result = (i64)((unsigned long long)a + b); return true;
    case WRAPPING_MULTIPLY: *result = (i64)((unsigned long long)a * b); return true;
    case MINIMUM: *result = a < b ? a : b; return true;
    case MAXIMUM: *result = a > b ? a : b; return true;
    case BELOW: *result = a < b; return true;
    case FLOOR_DIVIDE:
      if (b == 0 || (a == LLONG_MIN && b == -1)) return false;
      *result = a / b - (a % b != 0 && (a < 0) != (b < 0));
      return true;
    case GCD:
      if (a < 0 || b < 0) return false;
      for (i64 rest; b; a = b, b = rest) rest = a % b;
      *result = a;
      return true;
    case DIVISOR_UP_TO:
      for (b = a < b ? a : b; b > 1 && a % b; --b) {}
      *result = b > 1 ? b : 1;
      return true;
    case TIMES_FLOAT: {
      double factor;
      memcpy(&factor, &b, sizeof factor);
      const double product = floor((double)a * factor);
      if (!(fabs(product) < 0x1p63)) return false;
      *result = (i64)product;
      return true;
    }
  }
  return false;
}

bool graphc_bind(const i64* instructions, i64 count, i64* registers, i64 sizes) {
  for (i64* result = registers + sizes; count--; instructions += 3, ++result) {
    if (instructions[0] == CONSTANT) *result = instructions[1];
    else if (!evaluate(instructions[0], registers[instructions[1]], registers[instructions[2]], result)) return false;
  }
  return true;
}
