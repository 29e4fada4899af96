#version 450
#extension GL_GOOGLE_include_directive : require

// Adds up the slices of a product that was split along its depth, in a fixed order, and applies the epilogue.
//
//   vec4 load_partial(int batch, int row, int column)   batch counts on through the slices
//   void store_out(int batch, int row, int column, vec4 result)

#include "common.glsl"
#include "hooks.glsl"

layout(local_size_x = THREADS) in;

void main() {
  int batch = INVOCATION_INDEX;
  int column = take_digit(batch, COLUMNS);
  int row = take_digit(batch, ROWS);
  if (batch >= BATCHES) {
    return;
  }
  vec4 sum = vec4(0.0);
  for (int slice = 0; slice < SPLITS; ++slice) {
    sum += load_partial(slice * BATCHES + batch, row, column);
  }
  store_out(batch, row, column, sum);
}
