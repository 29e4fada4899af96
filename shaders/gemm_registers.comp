#version 450
#extension GL_GOOGLE_include_directive : require
#if HALF
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#endif

// A matrix product from a tile of registers, with no shared memory and no barrier: the kernel for
// phones and for the floor. Columns and depth count texels; a tap is one position of a window.
//
//   vec4 load_a(int batch, int row, int tap, int depth)
//   mat4 load_b(int batch, int tap, int depth, int column)   [k] holds the four columns at depth k
//   void store_out(int batch, int row, int column, vec4 result)

#include "common.glsl"
#include "hooks.glsl"

#if HALF
// Four products add up in fp16; the running sum stays in fp32.
#define FACTOR_A f16vec4
#define FACTOR_B f16mat4
#else
#define FACTOR_A vec4
#define FACTOR_B mat4
#endif

layout(local_size_x = THREADS) in;

void main() {
#if SHARED_COLUMNS
  // The whole workgroup reads the same weights, which some devices then load once.
  int batch = workgroup_index();
  int first_column = take_digit(batch, ceil_divide(COLUMNS, TILE_COLUMNS)) * TILE_COLUMNS;
  int first_row = (take_digit(batch, ceil_divide(ROWS, THREADS * TILE_ROWS)) * THREADS + int(gl_LocalInvocationID.x)) * TILE_ROWS;
#else
  int batch = INVOCATION_INDEX;
  int first_column = take_digit(batch, ceil_divide(COLUMNS, TILE_COLUMNS)) * TILE_COLUMNS;
  int first_row = take_digit(batch, ceil_divide(ROWS, TILE_ROWS)) * TILE_ROWS;
#endif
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
      FACTOR_A a[TILE_ROWS];
      [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
        a[i] = FACTOR_A(load_a(batch, min(first_row + i, ROWS - 1), tap, depth));
      }
      [[unroll]] for (int j = 0; j < TILE_COLUMNS; ++j) {
        FACTOR_B b = FACTOR_B(load_b(batch, tap, depth, min(first_column + j, COLUMNS - 1)));
        [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
#if HALF
          sums[i][j] += vec4(b * a[i]);
#else
          sums[i][j] = multiply_add(b, a[i], sums[i][j]);
#endif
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
