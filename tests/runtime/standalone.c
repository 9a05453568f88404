// Binds and runs the Program that program.h holds, with no Python: `x.sum(1)` for the rows and columns in argv.
#include <stdio.h>
#include <stdlib.h>

#include "program.h"
#include "runtime.h"

int main(int argc, char** argv) {
  static i64 registers[4096], bases[64], arguments[4096];
  const i64 rows = registers[0] = atoi(argv[1]), columns = registers[1] = atoi(argv[2]);
  if (!graphc_bind(code, sizeof code / sizeof *code / 3, registers, 2)) return puts("another family"), 0;
  double *const x = malloc(rows * columns * sizeof *x), *const sums = malloc(rows * sizeof *sums);
  for (i64 i = 0; i < rows * columns; ++i) x[i] = i;
  bases[0] = (i64)aligned_alloc(256, registers[ARENA_BYTES] + 256), bases[3] = (i64)x, bases[4] = (i64)sums;
  graphc_start_cpu(SCRATCH_BYTES);
  graphc_use_threads(2);
  graphc_call call = {registers, kernels, bases, arguments, aligned_alloc(64, SCRATCH_BYTES)};
  if (graphc_run_cpu(script, &call) != GRAPHC_DONE) return 1;
  for (i64 i = 0; i < rows; ++i) printf("%.0f\n", sums[i]);
}
