#version 450
#extension GL_GOOGLE_include_directive : require

// Depthwise convolution. An invocation holds TILE neighbouring outputs of four channels and one row
// of the window in registers, and loads each input texel under them once.
//
//   vec4 load_input(int line, int tap_row, int column, int channel)   column counts the padding
//   vec4 load_weight(int tap_row, int tap, int channel)
//   void store_out(int line, int across, int channel, vec4 result)

#include "common.glsl"
#include "hooks.glsl"

layout(local_size_x = THREADS) in;

const int REACH = (TAPS - 1) * DILATION;

void main() {
  int line = INVOCATION_INDEX;
  int channel = take_digit(line, CHANNELS);
  int first = take_digit(line, ceil_divide(WIDTH, TILE)) * TILE;
  if (line >= LINES) {
    return;
  }
  int last_column = (WIDTH - 1) * STRIDE + REACH;

  vec4 sums[TILE];
  [[unroll]] for (int i = 0; i < TILE; ++i) {
    sums[i] = vec4(0.0);
  }
  for (int tap_row = 0; tap_row < TAP_ROWS; ++tap_row) {
    vec4 weights[TAPS];
    [[unroll]] for (int tap = 0; tap < TAPS; ++tap) {
      weights[tap] = load_weight(tap_row, tap, channel);
    }
    [[unroll]] for (int offset = 0; offset <= (TILE - 1) * STRIDE + REACH; ++offset) {
      vec4 texel = load_input(line, tap_row, min(first * STRIDE + offset, last_column), channel);
      [[unroll]] for (int i = 0; i < TILE; ++i) {
        int distance = offset - i * STRIDE;
        if (distance >= 0 && distance <= REACH && distance % DILATION == 0) {
          sums[i] += texel * weights[distance / DILATION];
        }
      }
    }
  }
  [[unroll]] for (int i = 0; i < TILE; ++i) {
    if (first + i < WIDTH) {
      store_out(line, first + i, channel, sums[i]);
    }
  }
}
