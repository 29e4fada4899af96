#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#pragma use_vulkan_memory_model

// A matrix product on cooperative matrices: fp16 factors, fp32 sums. The workgroup's subgroups form
// a grid over its tile. See gemm_staging.glsl.

#include "common.glsl"
#include "hooks.glsl"

layout(constant_id = 0) const int SIDE = 16;  // of the device's square matrices
layout(constant_id = 1) const int THREADS = 128;
layout(local_size_x_id = 2) in;

#define STAGED uvec4
#define DEPTH_FIRST_B true

const int SIDE_UNITS = SIDE / 8;
const int SIDE_TEXELS = SIDE / 4;
const int SUBGROUPS = GRID_ROWS * GRID_COLUMNS;
const int SUBGROUP_SIZE = THREADS / SUBGROUPS;
const int OWN_ROWS = TILE_ROWS / GRID_ROWS / SIDE;
const int OWN_TEXELS = TILE_COLUMNS / GRID_COLUMNS;
const int OWN_COLUMNS = OWN_TEXELS / SIDE_TEXELS;

// First the rows of a and then the columns of b, each along the depth, as matrix units read them. At the end it holds
// a band of each subgroup's results. A spare unit in each line spreads the lines over the banks.
const int STRIDE = TILE_DEPTH + 1;
const int FIRST_B = TILE_ROWS * STRIDE;
const int RESULT_STRIDE = OWN_TEXELS + (SUBGROUPS * SIDE * (OWN_TEXELS + 1) <= SHARED_UNITS ? 1 : 0);
shared uvec4 tiles[SHARED_UNITS];

void stage_a(int row, int depth, uvec4 unit) {
  tiles[row * STRIDE + depth] = unit;
}

// One column of the two texels of halves that a unit holds.
uint column_pair(uvec4 texels, int column) {
  f16vec2 first = unpackFloat2x16(texels[column / 2]), second = unpackFloat2x16(texels[2 + column / 2]);
  return packFloat2x16(f16vec2(first[column % 2], second[column % 2]));
}

// block[j] is column j, or with TRANSPOSES_B the four columns at depth 2 * j and then at the next.
void stage_b(int column, int depth, uvec4 block[4]) {
  [[unroll]] for (int j = 0; j < 4; ++j) {
#if TRANSPOSES_B
    uvec4 unit = uvec4(column_pair(block[0], j), column_pair(block[1], j), column_pair(block[2], j), column_pair(block[3], j));
#else
    uvec4 unit = block[j];
#endif
    tiles[FIRST_B + (4 * column + j) * STRIDE + depth] = unit;
  }
}

#include "gemm_staging.glsl"

#define MatrixA coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseA>
#define MatrixB coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseAccumulator>

void main() {
  Tile tile = start_tile();
  int row = int(gl_SubgroupID / GRID_COLUMNS) * OWN_ROWS * SIDE;
  int column = int(gl_SubgroupID % GRID_COLUMNS) * OWN_TEXELS;
  int own_a = row * STRIDE;
  int own_b = FIRST_B + 4 * column * STRIDE;

  // From a constant, NVK's compiler lays the sums out unaligned, and copies them around every multiplication.
  Sums sums[OWN_ROWS * OWN_COLUMNS];
  [[unroll]] for (int i = 0; i < OWN_ROWS * OWN_COLUMNS; ++i) {
    sums[i] = coopMatMulAdd(MatrixA(0.0), MatrixB(0.0), Sums(0.0));
  }
  for (int depth = tile.first_depth; depth < tile.end_depth; depth += TILE_DEPTH) {
    stage_tiles(tile, depth);
    barrier();
    fetch_tiles(tile, depth + TILE_DEPTH);
    for (int k = 0; k < TILE_DEPTH; k += SIDE_UNITS) {
      MatrixB b[OWN_COLUMNS];
      [[unroll]] for (int j = 0; j < OWN_COLUMNS; ++j) {
        coopMatLoad(b[j], tiles, own_b + j * SIDE * STRIDE + k, STRIDE, gl_CooperativeMatrixLayoutColumnMajor);
      }
      [[unroll]] for (int i = 0; i < OWN_ROWS; ++i) {
        MatrixA a;
        coopMatLoad(a, tiles, own_a + i * SIDE * STRIDE + k, STRIDE, gl_CooperativeMatrixLayoutRowMajor);
        [[unroll]] for (int j = 0; j < OWN_COLUMNS; ++j) {
          sums[i * OWN_COLUMNS + j] = coopMatMulAdd(a, b[j], sums[i * OWN_COLUMNS + j]);
        }
      }
    }
    barrier();
  }

  // A matrix's elements lie in no known order in its invocations, so the epilogue reads them from shared memory.
  // The loops stay rolled, so that the shader holds one copy of the epilogue.
  int own_results = int(gl_SubgroupID) * SIDE * RESULT_STRIDE;
  [[dont_unroll]] for (int band = 0; band < OWN_ROWS; ++band) {
    [[unroll]] for (int i = 0; i < OWN_ROWS; ++i) {
      if (i == band) {
        [[unroll]] for (int j = 0; j < OWN_COLUMNS; ++j) {
          coopMatStore(sums[i * OWN_COLUMNS + j], tiles, own_results + j * SIDE_TEXELS, RESULT_STRIDE,
                       gl_CooperativeMatrixLayoutRowMajor);
        }
      }
    }
    barrier();
    [[dont_unroll]] for (int first = 0; first < SIDE * OWN_TEXELS; first += SUBGROUP_SIZE) {
      uint texel = uint(first) + gl_SubgroupInvocationID;
      int y = int(texel / OWN_TEXELS), x = int(texel % OWN_TEXELS);
      store_result(tile, row + band * SIDE + y, column + x, uintBitsToFloat(tiles[own_results + y * RESULT_STRIDE + x]));
    }
    barrier();
  }
}
