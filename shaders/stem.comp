#version 450
#extension GL_GOOGLE_include_directive : require

// A convolution of so few channels that a pixel is one texel, as a network's first layer is. An invocation holds
// TILE_ROWS neighbouring pixels by TILE_COLUMNS texels of the output, loads each input texel under them once, and
// multiplies only the CHANNELS lanes that exist.
//
//   Tile locate_tile(int number)
//   bool has_row(Tile tile, int tap_row)                          false where that row of the window is padding
//   FACTORS[SPAN] load_row(Tile tile, int tap_row)                the input pixels under the tile
//   FACTORS[BLOCK] load_weights(Tile tile, int tap_row, int tap)  [k * TILE_COLUMNS + j] is column j of channel k
//   void store_out(Tile tile, int i, int j, vec4 result)          skips what lies past an edge

#include "common.glsl"

#define BLOCK (CHANNELS * TILE_COLUMNS)
#define SPAN ((TILE_ROWS - 1) * STRIDE + TAPS)

#include "hooks.glsl"

#define EACH_ROW [[unroll]] for (int i = 0; i < TILE_ROWS; ++i)
#define EACH_COLUMN [[unroll]] for (int j = 0; j < TILE_COLUMNS; ++j)

#if WIDENS_EACH_ROW
#define SUM vec4
#else
#define SUM FACTORS
#endif

layout(local_size_x = THREADS) in;

void main() {
  if (INVOCATION_INDEX >= TILES) {
    return;
  }
  Tile tile = locate_tile(INVOCATION_INDEX);
  SUM sums[TILE_ROWS][TILE_COLUMNS];
  EACH_ROW EACH_COLUMN sums[i][j] = SUM(0.0);
  [[dont_unroll]] for (int tap_row = 0; tap_row < TAP_ROWS; ++tap_row) {
    if (!has_row(tile, tap_row)) {
      continue;
    }
    // In fp16 each row of the window adds up apart, which rounds less than one long sum does.
    FACTORS chunk[TILE_ROWS][TILE_COLUMNS];
    EACH_ROW EACH_COLUMN chunk[i][j] = FACTORS(sums[i][j]);
    FACTORS pixels[SPAN] = load_row(tile, tap_row);
    [[unroll]] for (int tap = 0; tap < TAPS; ++tap) {
      FACTORS weights[BLOCK] = load_weights(tile, tap_row, tap);
      [[unroll]] for (int k = 0; k < CHANNELS; ++k) {
        EACH_ROW EACH_COLUMN {
          FACTORS pixel = FACTORS(pixels[i * STRIDE + tap][k]);
          FACTORS weight = weights[k * TILE_COLUMNS + j];
          chunk[i][j] = HALF != 0 && tap + k == 0 ? pixel * weight : fma(pixel, weight, chunk[i][j]);
        }
      }
    }
    EACH_ROW EACH_COLUMN sums[i][j] = HALF != 0 ? sums[i][j] + SUM(chunk[i][j]) : SUM(chunk[i][j]);
  }
  EACH_ROW EACH_COLUMN store_out(tile, i, j, vec4(sums[i][j]));
}
