#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_integer_dot_product : require

// A product of int8 activations and 4- or 8-bit weights, from a tile of registers. Columns and depth count texels.
// Within a group of weights that share a scale, the sum of (a - zero_a) * (b - zero_b) is exact:
//   dot(a, b) - zero_a * sum(b) - zero_b * sum(a - zero_a)
//
//   PlaceA locate_a(int batch, int row, int tap), and PlaceB locate_b(int batch, int tap, int column)
//   uint load_a(PlaceA place, int depth, uint padding)                  four bytes along the depth
//   int load_zero_a(int batch, int row)
//   ivec4 load_b(PlaceB place, int depth)                               for each column, the word that holds that depth
//   vec4 load_zero_b(int batch, int tap, int depth, int column), and load_scale_b alike
//   void store_out(int batch, int row, int column, vec4 result)         applies the activations' scale

#include "common.glsl"
#include "hooks.glsl"

layout(local_size_x = THREADS) in;

const int ONES = 0x01010101;
// A nibble becomes the high half of a byte, which keeps its sign and multiplies it by 16.
const int WEIGHT_SHIFT = 8 - BITS;

ivec4 weight_bytes(ivec4 words, int depth) {
#if BITS == 4
  words = (words >> (16 * (depth & 1))) & 0xffff;
  words = (words | (words << 8)) & 0x00ff00ff;
  words = ((words | (words << 4)) & 0x0f0f0f0f) << 4;
#endif
  return words;
}

ivec4 dots(int a, ivec4 b) {
  return ivec4(dotPacked4x8EXT(a, b.x), dotPacked4x8EXT(a, b.y), dotPacked4x8EXT(a, b.z), dotPacked4x8EXT(a, b.w));
}

// Signed bytes. Padding and what lies past the end hold the zero point, so they add nothing.
int activation_bytes(PlaceA place, int depth, int zero) {
  uint padding = uint(zero & 255) * uint(ONES);
  uint bytes = load_a(place, depth, padding);
#if HAS_TAIL
  if (4 * depth + 4 > LENGTH) {
    bytes = bitfieldInsert(padding, bytes, 0, 8 * (LENGTH & 3));
  }
#endif
  return int(UNSIGNED != 0 ? bytes ^ 0x80808080u : bytes);
}

void main() {
  int batch = INVOCATION_INDEX;
  int first_column = take_digit(batch, ceil_divide(COLUMNS, TILE_COLUMNS)) * TILE_COLUMNS;
  int first_row = take_digit(batch, ceil_divide(ROWS, TILE_ROWS)) * TILE_ROWS;
  if (batch >= BATCHES) {
    return;
  }

  vec4 sums[TILE_ROWS][TILE_COLUMNS];
  int zeros[TILE_ROWS];
  [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
    zeros[i] = load_zero_a(batch, min(first_row + i, ROWS - 1));
    [[unroll]] for (int j = 0; j < TILE_COLUMNS; ++j) {
      sums[i][j] = vec4(0.0);
    }
  }
  int texels = ceil_divide(LENGTH, 4);
  for (int tap = 0; tap < TAPS; ++tap) {
    PlaceA rows[TILE_ROWS];
    [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
      rows[i] = locate_a(batch, min(first_row + i, ROWS - 1), tap);
    }
    PlaceB columns[TILE_COLUMNS];
    [[unroll]] for (int j = 0; j < TILE_COLUMNS; ++j) {
      columns[j] = locate_b(batch, tap, min(first_column + j, COLUMNS - 1));
    }
    for (int start = 0; start < texels; start += GROUP) {
      ivec4 products[TILE_ROWS][TILE_COLUMNS], b_sums[TILE_COLUMNS];
      int a_sums[TILE_ROWS];
      [[unroll]] for (int j = 0; j < TILE_COLUMNS; ++j) {
        b_sums[j] = ivec4(0);
        [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
          products[i][j] = ivec4(0);
          a_sums[i] = 0;
        }
      }
      int end = min(start + GROUP, texels);
      for (int depth = start; depth < end; ++depth) {
        int a[TILE_ROWS];
        [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
          a[i] = activation_bytes(rows[i], depth, zeros[i]);
#if HAS_ZERO_B
          a_sums[i] += dotPacked4x8EXT(a[i], ONES);
#endif
        }
        [[unroll]] for (int j = 0; j < TILE_COLUMNS; ++j) {
          ivec4 b = weight_bytes(load_b(columns[j], depth), depth);
          b_sums[j] += dots(ONES, b);
          [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
            products[i][j] += dots(a[i], b);
          }
        }
      }
      [[unroll]] for (int j = 0; j < TILE_COLUMNS; ++j) {
        int column = min(first_column + j, COLUMNS - 1);
        vec4 scale = load_scale_b(batch, tap, start, column), zero_b = load_zero_b(batch, tap, start, column);
        [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
          int zero_a = zeros[i] - 128 * UNSIGNED;
          vec4 sum = vec4((products[i][j] - zero_a * b_sums[j]) >> WEIGHT_SHIFT);
#if HAS_ZERO_B
          sum -= zero_b * float(a_sums[i] - zero_a * 4 * (end - start));
#endif
          sums[i][j] += sum * scale;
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
