#version 450
#extension GL_GOOGLE_include_directive : require

// Scatters in place. Steps that may hit the same element run in order in one invocation, which
// needs no float atomics and gives the same bits every time.
//
//   void update(int point, int step)

#include "common.glsl"
#include "hooks.glsl"

layout(local_size_x = THREADS) in;

void main() {
  int point = INVOCATION_INDEX;
  if (point < POINTS) {
    for (int step = 0; step < STEPS; ++step) {
      update(point, step);
    }
  }
}
