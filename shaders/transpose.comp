#version 450
#extension GL_GOOGLE_include_directive : require

// Changes the packed dimension. Each invocation turns a block of 4 x 4 elements in its registers, and
// a workgroup covers a tile of blocks, so that loads and stores are both whole, neighbouring texels.
//
//   TEXEL load_source(int outer, int y, int x_texel)
//   void store_out(int outer, int x, int y_texel, TEXEL result)

#include "common.glsl"
#include "hooks.glsl"

layout(local_size_x = TILE_X * TILE_Y) in;

void main() {
  int outer = workgroup_index();
  int y_texel = take_digit(outer, ceil_divide(HEIGHT, 4 * TILE_Y)) * TILE_Y + int(gl_LocalInvocationID.x % TILE_Y);
  int x_texel = take_digit(outer, ceil_divide(WIDTH, 4 * TILE_X)) * TILE_X + int(gl_LocalInvocationID.x / TILE_Y);
  if (outer >= OUTER || 4 * x_texel >= WIDTH || 4 * y_texel >= HEIGHT) {
    return;
  }
  TEXEL rows[4];
  [[unroll]] for (int i = 0; i < 4; ++i) {
    rows[i] = load_source(outer, min(4 * y_texel + i, HEIGHT - 1), x_texel);
  }
  [[unroll]] for (int i = 0; i < 4; ++i) {
    if (4 * x_texel + i < WIDTH) {
      store_out(outer, 4 * x_texel + i, y_texel, TEXEL(rows[0][i], rows[1][i], rows[2][i], rows[3][i]));
    }
  }
}
