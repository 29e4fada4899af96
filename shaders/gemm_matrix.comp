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

// Four halves. Sixteen spare bytes a row keep rows aligned and spread them over the banks.
#define STAGED uvec2
#define STRIDE_A (TILE_DEPTH + 2)
#define STRIDE_B (TILE_COLUMNS + 2)
#include "gemm_staging.glsl"

#define MatrixA coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseA>
#define MatrixB coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseAccumulator>

const int SIDE_TEXELS = SIDE / 4;
const int MATRIX_TEXELS = SIDE * SIDE_TEXELS;
const int SUBGROUP_SIZE = THREADS / (GRID_ROWS * GRID_COLUMNS);
const int OWN_ROWS = TILE_ROWS / GRID_ROWS / SIDE;
const int OWN_COLUMNS = TILE_COLUMNS / GRID_COLUMNS / SIDE_TEXELS;

// A matrix's elements lie in no known order in its invocations, so the epilogue reads them from here.
shared vec4 results[GRID_ROWS * GRID_COLUMNS * MATRIX_TEXELS];

void main() {
  Tile tile = own_tile();
  int thread = int(gl_LocalInvocationID.x);
  int row = int(gl_SubgroupID / GRID_COLUMNS) * OWN_ROWS * SIDE;
  int column = int(gl_SubgroupID % GRID_COLUMNS) * OWN_COLUMNS * SIDE_TEXELS;

  Sums sums[OWN_ROWS * OWN_COLUMNS];
  [[unroll]] for (int i = 0; i < OWN_ROWS * OWN_COLUMNS; ++i) {
    sums[i] = Sums(0.0);
  }
  fetch_tiles(tile, tile.first_depth, thread);
  for (int depth = tile.first_depth; depth < tile.end_depth; depth += TILE_DEPTH) {
    stage_tiles(thread);
    barrier();
    fetch_tiles(tile, depth + TILE_DEPTH, thread);
    for (int k = 0; k < TILE_DEPTH; k += SIDE_TEXELS) {
      MatrixB b[OWN_COLUMNS];
      [[unroll]] for (int j = 0; j < OWN_COLUMNS; ++j) {
        coopMatLoad(b[j], tile_b, 4 * k * STRIDE_B + column + j * SIDE_TEXELS, STRIDE_B, gl_CooperativeMatrixLayoutRowMajor);
      }
      [[unroll]] for (int i = 0; i < OWN_ROWS; ++i) {
        MatrixA a;
        coopMatLoad(a, tile_a, (row + i * SIDE) * STRIDE_A + k, STRIDE_A, gl_CooperativeMatrixLayoutRowMajor);
        [[unroll]] for (int j = 0; j < OWN_COLUMNS; ++j) {
          sums[i * OWN_COLUMNS + j] = coopMatMulAdd(a, b[j], sums[i * OWN_COLUMNS + j]);
        }
      }
    }
    barrier();
  }

  // The outer loop stays rolled, so that the shader holds few copies of the epilogue.
  int own_results = int(gl_SubgroupID) * MATRIX_TEXELS;
  [[dont_unroll]] for (int matrix = 0; matrix < OWN_ROWS * OWN_COLUMNS; ++matrix) {
    Sums chosen = sums[0];
    [[unroll]] for (int i = 1; i < OWN_ROWS * OWN_COLUMNS; ++i) {
      if (i == matrix) {
        chosen = sums[i];
      }
    }
    coopMatStore(chosen, results, own_results, SIDE_TEXELS, gl_CooperativeMatrixLayoutRowMajor);
    subgroupBarrier();
    [[unroll]] for (int first = 0; first < MATRIX_TEXELS; first += SUBGROUP_SIZE) {
      int texel = first + int(gl_SubgroupInvocationID);
      store_result(tile, row + matrix / OWN_COLUMNS * SIDE + texel / SIDE_TEXELS,
                   column + matrix % OWN_COLUMNS * SIDE_TEXELS + texel % SIDE_TEXELS, results[own_results + texel]);
    }
    subgroupBarrier();
  }
}
