#version 450
#extension GL_GOOGLE_include_directive : require

// Looks through a step's result for values that were too large for fp16, one texel for each invocation.
//
//   vec4 load_source(int texel)  0 past the end of a row
//   IS_STORED_IN_HALF            then a saturated value is the largest that fp16 has
//   IS_COMPUTED_IN_HALF          then it may have overflowed to an infinity, and that to NaN

#include "common.glsl"
#include "hooks.glsl"

layout(local_size_x = THREADS) in;

void main() {
  int texel = INVOCATION_INDEX;
  if (texel >= TEXELS) {
    return;
  }
  vec4 values = load_source(texel);
  [[unroll]] for (int lane = 0; lane < 4; ++lane) {
    bool is_largest = magnitude_bits(values[lane]) == floatBitsToUint(LARGEST_FLOAT16);
    if ((IS_STORED_IN_HALF != 0 && is_largest) || (IS_COMPUTED_IN_HALF != 0 && !is_finite(values[lane]))) {
      found_saturation = 1;
    }
  }
}
