#version 450
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"
#include "hooks.glsl"

layout(local_size_x = THREADS) in;

void main() {
  int batch = INVOCATION_INDEX;
  int first_column = take_digit(batch, ceil_divide(COLUMNS, TILE_COLUMNS)) * TILE_COLUMNS;
  int first_row = take_digit(batch, ceil_divide(ROWS, TILE_ROWS)) * TILE_ROWS;
  if (batch >= BATCHES) {
    return;
  }
  vec4 sums[TILE_ROWS][TILE_COLUMNS];
  [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
    [[unroll]] for (int j = 0; j < TILE_COLUMNS; ++j) {
      sums[i][j] = vec4(0.0);
    }
  }
  for (int tap = 0; tap < TAPS; ++tap) {
    for (int depth = 0; depth < DEPTH; ++depth) {
      vec4 a[TILE_ROWS];
      [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
        a[i] = load_a(batch, min(first_row + i, ROWS - 1), tap, depth);
      }
      [[unroll]] for (int j = 0; j < TILE_COLUMNS; ++j) {
        mat4 b = load_b(batch, tap, depth, min(first_column + j, COLUMNS - 1));
        [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
          sums[i][j] += b * a[i];
        }
      }
    }
  }
  [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
    [[unroll]] for (int j = 0; j < TILE_COLUMNS; ++j) {
      if (first_row + i < ROWS && first_column + j < COLUMNS) {
        store_out(batch, first_row + i, first_column + j, sums[i][j]);
      }
    }
  }
}
