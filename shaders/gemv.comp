#version 450
#extension GL_GOOGLE_include_directive : require

// A product with very few rows, where reading the weights is all that costs. A workgroup owns
// TILE_COLUMNS texels of the result, and its invocations share out the depth, RUN texels at a step.
//
//   vec4[RUN] load_a(int batch, int row, int step)
//   vec4[4 * RUN] load_b(int batch, int step, int column)
//   vec4 load_scale(int batch, int step, int column)      if SCALED: a factor that load_b leaves out
//   void store_out(int batch, int row, int column, vec4 result)

#include "common.glsl"
#include "hooks.glsl"

layout(local_size_x = THREADS) in;

const int SLICES = THREADS / TILE_COLUMNS;
// The slices add up in two rounds, each of few enough terms.
const int GROUPS = SLICES > 8 ? 8 : 1;

shared vec4 partials[TILE_ROWS * THREADS];

vec4 add_partials(int first, int count, int spacing) {
  vec4 sum = vec4(0.0);
  [[unroll]] for (int i = 0; i < count; ++i) {
    sum += partials[first + i * spacing];
  }
  return sum;
}

void main() {
  int thread = int(gl_LocalInvocationID.x);
  int slice = thread / TILE_COLUMNS;
  int batch = workgroup_index();
  int first_row = take_digit(batch, ceil_divide(ROWS, TILE_ROWS)) * TILE_ROWS;
  int column = take_digit(batch, ceil_divide(COLUMNS, TILE_COLUMNS)) * TILE_COLUMNS + thread % TILE_COLUMNS;
  // No early return: every invocation must reach the barriers.
  bool has_column = batch < BATCHES && column < COLUMNS;

  vec4 sums[TILE_ROWS];
  [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
    sums[i] = vec4(0.0);
  }
  for (int step = slice; step < (has_column ? STEPS : 0); step += SLICES) {
#if TEXEL_BY_TEXEL
    // Of each call only one texel is used and kept, so that few values are live at once.
    [[unroll]] for (int k = 0; k < RUN; ++k) {
      vec4 b[4 * RUN] = load_b(batch, step, column);
      [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
        vec4 a[RUN] = load_a(batch, min(first_row + i, ROWS - 1), step);
        sums[i] = multiply_add(mat4(b[4 * k], b[4 * k + 1], b[4 * k + 2], b[4 * k + 3]), a[k], sums[i]);
      }
    }
#else
    vec4 b[4 * RUN] = load_b(batch, step, column);
#if SCALED
    vec4 scale = load_scale(batch, step, column);
#endif
    [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
      vec4 a[RUN] = load_a(batch, min(first_row + i, ROWS - 1), step);
      vec4 sum = SCALED != 0 ? vec4(0.0) : sums[i];
      [[unroll]] for (int k = 0; k < RUN; ++k) {
        sum = multiply_add(mat4(b[4 * k], b[4 * k + 1], b[4 * k + 2], b[4 * k + 3]), a[k], sum);
      }
#if SCALED
      sum = fma(sum, scale, sums[i]);
#endif
      sums[i] = sum;
    }
#endif
  }

  [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
    partials[i * THREADS + thread] = sums[i];
  }
  barrier();
  if (slice < GROUPS) {
    [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
      partials[i * THREADS + thread] = add_partials(i * THREADS + thread, SLICES / GROUPS, GROUPS * TILE_COLUMNS);
    }
  }
  barrier();
  if (has_column && slice < TILE_ROWS && first_row + slice < ROWS) {
    store_out(batch, first_row + slice, column, add_partials(slice * THREADS + thread % TILE_COLUMNS, GROUPS, TILE_COLUMNS));
  }
}
