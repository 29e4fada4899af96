#version 450
#extension GL_GOOGLE_include_directive : require

// Merges the splits of attention_decode.comp. An invocation finishes one texel of one row.
//
//   vec4 load_partial(int texel)

#include "common.glsl"
#include "hooks.glsl"
#include "attention.glsl"

layout(local_size_x = THREADS) in;

void main() {
  int batch = INVOCATION_INDEX;
  int width = take_digit(batch, WIDTH);
  int first_texel = batch * SPLITS * (WIDTH + 1);
  int row = take_digit(batch, ROWS);
  if (batch >= BATCHES) {
    return;
  }
  float largest = LOWEST, total = 0.0;
  vec4 sum = vec4(0.0);
  for (int split = 0; split < SPLITS; ++split) {
    int line = first_texel + split * (WIDTH + 1);
    vec2 own = load_partial(line + WIDTH).xy;
    if (floatBitsToUint(own.y) == 0u) {
      continue;  // it saw no key, and may have stored no sums
    }
    float shrink = raise(largest, own.x), share = weight(own.x, largest);
    total = total * shrink + own.y * share;
    sum = sum * shrink + load_partial(line + width) * share;
  }
  store_out(batch, row, width, normalized(sum, total));
}
