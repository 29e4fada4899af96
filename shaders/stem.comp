#version 450
#extension GL_GOOGLE_include_directive : require

// A convolution of so few channels that a pixel is one texel, as a network's first layer is. An invocation holds
// TILE_ROWS neighbouring pixels by TILE_COLUMNS texels of the output, loads each input texel under them once, and
// multiplies only the CHANNELS lanes that exist.
//
//   Tile locate_tile(int number)
//   FACTORS load_input(Tile tile, int tap_row, int offset)       offset counts input pixels from the tile's first
//   FACTORS[BLOCK] load_weights(Tile tile, int tap_row, int tap)   [k * TILE_COLUMNS + j] is column j of channel k
//   void store_out(Tile tile, int i, int j, vec4 result)         skips what lies past an edge

#include "common.glsl"

#define BLOCK (CHANNELS * TILE_COLUMNS)

#include "hooks.glsl"

#define EACH_ROW [[unroll]] for (int i = 0; i < TILE_ROWS; ++i)
#define EACH_COLUMN [[unroll]] for (int j = 0; j < TILE_COLUMNS; ++j)

layout(local_size_x = THREADS) in;

const int SPAN = (TILE_ROWS - 1) * STRIDE + TAPS;

void main() {
  if (INVOCATION_INDEX >= TILES) {
    return;
  }
  Tile tile = locate_tile(INVOCATION_INDEX);
  vec4 sums[TILE_ROWS][TILE_COLUMNS];
  FACTORS chunk[TILE_ROWS][TILE_COLUMNS];
  EACH_ROW EACH_COLUMN {
    sums[i][j] = vec4(0.0);
    chunk[i][j] = FACTORS(0.0);
  }
  [[dont_unroll]] for (int tap_row = 0; tap_row < TAP_ROWS; ++tap_row) {
    FACTORS pixels[SPAN];
    [[unroll]] for (int tap = 0; tap < TAPS; ++tap) {
      // Each pixel is loaded when it is first needed, which keeps few alive.
      EACH_ROW if (tap < STRIDE || i == TILE_ROWS - 1) {
        pixels[i * STRIDE + tap] = load_input(tile, tap_row, i * STRIDE + tap);
      }
      FACTORS weights[BLOCK] = load_weights(tile, tap_row, tap);
      [[unroll]] for (int k = 0; k < CHANNELS; ++k) {
        EACH_ROW EACH_COLUMN {
          chunk[i][j] = fma(FACTORS(pixels[i * STRIDE + tap][k]), weights[k * TILE_COLUMNS + j], chunk[i][j]);
        }
      }
    }
#if WIDENS_EACH_ROW
    EACH_ROW EACH_COLUMN {
      sums[i][j] += vec4(chunk[i][j]);
      chunk[i][j] = FACTORS(0.0);
    }
#endif
  }
  EACH_ROW EACH_COLUMN store_out(tile, i, j, WIDENS_EACH_ROW != 0 ? sums[i][j] : vec4(chunk[i][j]));
}
