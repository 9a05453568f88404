// Feeds one input to two exported libraries, and prints their outputs.
#include <stdio.h>

#include "affine.h"
#include "other.h"

int main(int count, char** weights) {
  float x[] = {1, 2, 3}, a[2], b[2];
  affine_context* first;
  other_context* second;
  if (affine_create(weights[1], &first) || other_create(weights[2], &second)) return 1;
  if (affine_run(first, &(affine_array){x, sizeof x, {1, 3}}, &(affine_array){a, sizeof a})) return 2;
  if (other_run(second, &(other_array){x, sizeof x, {1, 3}}, &(other_array){b, sizeof b})) return 3;
  printf("%g %g %g %g\n", a[0], a[1], b[0], b[1]);
  affine_destroy(first);
  other_destroy(second);
}
