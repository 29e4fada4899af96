#version 450
#extension GL_GOOGLE_include_directive : require

// Scatters in place. Steps that may hit the same element run in order in one invocation, which
// needs no float atomics and gives the same bits every time.
//
//   void update0(int point, int step)
//   void update1(int point, int step)    if there are two PIECES: another tensor's, in one step

#include "common.glsl"
#include "hooks.glsl"

layout(local_size_x = THREADS) in;

void main() {
  int point = INVOCATION_INDEX;
  if (point < POINTS) {
    for (int step = 0; step < STEPS; ++step) {
      update0(point, step);
    }
  }
#if PIECES > 1
  if (point >= POINTS && point < ALL_POINTS) {
    update1(point - POINTS, 0);
  }
#endif
}
