#version 450

// The .txt files beside this are the lab's reports of it, without NaN preservation.
layout(local_size_x = 64) in;
layout(push_constant) uniform Push { int taps, depth, rounds; };
layout(binding = 0) buffer Data { vec4 data[]; };

void main() {
  int index = int(gl_GlobalInvocationID.x);
  vec4 sum = vec4(0.0);
  for (int tap = 0; tap < taps; ++tap) {
    for (int k = 0; k < depth; ++k) {
      vec4 x = data[index + tap * depth + k];
      for (int i = 0; i < 2; ++i) {
        sum = fma(sum, x, x.yzwx);
      }
    }
  }
  for (int i = 0; i < rounds; ++i) {
    sum = fma(sum, sum.yzwx, sum.wxyz);
  }
  data[index] = sum;
}
