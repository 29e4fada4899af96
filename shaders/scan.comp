#version 450
#extension GL_GOOGLE_include_directive : require

// An inclusive scan of each row. TEAM invocations share a row: each totals its span, learns the total
// of the spans before it, and goes through its span again.
//
//   ELEMENT combine(ELEMENT a, ELEMENT b)      NEUTRAL is its identity
//   TEXEL load_source(int row, int texel)      NEUTRAL past the end of the row
//   void store_out(int row, int texel, TEXEL result)

#include "common.glsl"
#include "hooks.glsl"

layout(local_size_x = THREADS) in;

#if TEAM > 1
shared ELEMENT totals[THREADS];
#endif

void main() {
  int thread = int(gl_LocalInvocationID.x), member = thread % TEAM;
  int row = workgroup_index() * (THREADS / TEAM) + thread / TEAM;
  int span = ceil_divide(TEXELS, TEAM), first = member * span;
  // No early return: every invocation must reach the barriers.
  int end = row < ROWS ? min(first + span, TEXELS) : first;
  ELEMENT running = NEUTRAL;

#if TEAM > 1
  for (int texel = first; texel < end; ++texel) {
    TEXEL values = load_source(row, texel);
    [[unroll]] for (int lane = 0; lane < 4; ++lane) {
      running = combine(running, values[lane]);
    }
  }
  totals[thread] = running;
  barrier();
  [[unroll]] for (int distance = 1; distance < TEAM; distance *= 2) {
    if (member >= distance) {
      running = combine(totals[thread - distance], running);
    }
    barrier();
    totals[thread] = running;
    barrier();
  }
  running = member > 0 ? totals[max(thread - 1, 0)] : NEUTRAL;
#endif

  for (int texel = first; texel < end; ++texel) {
    TEXEL values = load_source(row, texel);
    [[unroll]] for (int lane = 0; lane < 4; ++lane) {
      values[lane] = running = combine(running, values[lane]);
    }
    store_out(row, texel, values);
  }
}
