#version 450
#extension GL_GOOGLE_include_directive : require

// A matrix product in fp32 from tiles in shared memory, for desktop GPUs. See gemm_staging.glsl.

#include "common.glsl"
#include "hooks.glsl"

#define STAGED vec4
#define DEPTH_FIRST_B false
#define THREADS (GRID_ROWS * GRID_COLUMNS)

const int STRIDE_A = TILE_DEPTH;
const int STRIDE_B = TILE_COLUMNS;
shared vec4 tile_a[TILE_ROWS * STRIDE_A];
shared vec4 tile_b[4 * TILE_DEPTH * STRIDE_B];

void stage_a(int row, int depth, vec4 unit) {
  tile_a[row * STRIDE_A + depth] = unit;
}

// block[k] holds the four columns at depth k.
void stage_b(int column, int depth, vec4 block[4]) {
  [[unroll]] for (int k = 0; k < 4; ++k) {
    tile_b[(4 * depth + k) * STRIDE_B + column] = block[k];
  }
}

#include "gemm_staging.glsl"

layout(local_size_x = THREADS) in;

// An invocation's rows and columns interleave with its neighbours', so that they read different banks.
const int OWN_ROWS = TILE_ROWS / GRID_ROWS;
const int OWN_COLUMNS = TILE_COLUMNS / GRID_COLUMNS;

void main() {
  Tile tile = start_tile();
  int row = int(gl_LocalInvocationID.x / GRID_COLUMNS);
  int column = int(gl_LocalInvocationID.x % GRID_COLUMNS);

  vec4 sums[OWN_ROWS][OWN_COLUMNS];
  [[unroll]] for (int i = 0; i < OWN_ROWS; ++i) {
    [[unroll]] for (int j = 0; j < OWN_COLUMNS; ++j) {
      sums[i][j] = vec4(0.0);
    }
  }
  for (int depth = tile.first_depth; depth < tile.end_depth; depth += TILE_DEPTH) {
    stage_tiles(tile, depth);
    barrier();
    fetch_tiles(tile, depth + TILE_DEPTH);
    for (int k = 0; k < TILE_DEPTH; ++k) {
      mat4 b[OWN_COLUMNS];
      [[unroll]] for (int j = 0; j < OWN_COLUMNS; ++j) {
        int first = 4 * k * STRIDE_B + column + j * GRID_COLUMNS;
        b[j] = mat4(tile_b[first], tile_b[first + STRIDE_B], tile_b[first + 2 * STRIDE_B], tile_b[first + 3 * STRIDE_B]);
      }
      [[unroll]] for (int i = 0; i < OWN_ROWS; ++i) {
        vec4 a = tile_a[(row + i * GRID_ROWS) * STRIDE_A + k];
        [[unroll]] for (int j = 0; j < OWN_COLUMNS; ++j) {
          sums[i][j] = multiply_add(b[j], a, sums[i][j]);
        }
      }
    }
    barrier();
  }
  [[unroll]] for (int i = 0; i < OWN_ROWS; ++i) {
    [[unroll]] for (int j = 0; j < OWN_COLUMNS; ++j) {
      store_result(tile, row + i * GRID_ROWS, column + j * GRID_COLUMNS, sums[i][j]);
    }
  }
}
