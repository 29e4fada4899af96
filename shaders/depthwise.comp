#version 450
#extension GL_GOOGLE_include_directive : require

// Depthwise convolution. An invocation computes a patch of outputs of four channels. A line is an image,
// or in three dimensions a slice of one; a plane is a slice of the window.
//
//   ivec4 locate_patch(int invocation)                          its line, row, column and channel
//   PLACE input_place(int line, int row, int column, int channel)   of line * PLANES + plane
//   FACTORS read_input(PLACE place)
//   FACTORS load_tap(int tap, int channel)                      with STARTS_FROM_BIAS, the bias follows the taps
//   void store_out(int line, int row, int column, int channel, WINDOW_SUM result)

#include "common.glsl"
#include "hooks.glsl"

#define WINDOW_PLACE PLACE
#define WINDOW_ROW_STEP ROW_STEP
#define WINDOW_COLUMN_STEP COLUMN_STEP
#define read_window read_input
#include "depthwise.glsl"

layout(local_size_x = THREADS) in;

const int PLANE_TAPS = WINDOW_HEIGHT * WINDOW_WIDTH;

void main() {
  if (INVOCATION_INDEX >= PATCHES) {
    return;
  }
  ivec4 located = locate_patch(INVOCATION_INDEX);
  int line = located.x;
  int first_row = located.y * PATCH_HEIGHT;
  int first_column = located.z * PATCH_WIDTH;
  int channel = located.w;

#if STARTS_FROM_BIAS
  WINDOW_SUM start = load_tap(PLANES * PLANE_TAPS, channel);
#else
  WINDOW_SUM start = WINDOW_SUM(0.0);
#endif
  WINDOW_SUM sums[PATCH_PIXELS];
  [[unroll]] for (int pixel = 0; pixel < PATCH_PIXELS; ++pixel) {
    sums[pixel] = start;
  }
  int top = first_row * ROW_STRIDE;
  int left = first_column * COLUMN_STRIDE;
  for (int plane = 0; plane < PLANES; ++plane) {
    add_window(input_place(line * PLANES + plane, top, left, channel), top, left, plane * PLANE_TAPS, channel, sums);
  }

  [[unroll]] for (int pixel = 0; pixel < PATCH_PIXELS; ++pixel) {
    int row = first_row + pixel / PATCH_WIDTH;
    int column = first_column + pixel % PATCH_WIDTH;
    if (pixel == 0 || OVERHANGS == 0 || (row < HEIGHT && column < WIDTH)) {
      store_out(line, row, column, channel, sums[pixel]);
    }
  }
}
