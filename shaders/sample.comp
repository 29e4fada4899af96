#version 450
#extension GL_GOOGLE_include_directive : require

// Draws a token from a row of logits, in one workgroup and with no sort. A draw is the token whose scaled logit plus
// Gumbel noise is largest. Top-k finds its threshold digit by digit. Top-p refuses a draw that has too much probability
// above it, and draws again from those tokens; with the same noise, that ends at the best of the nucleus.
//
//   vec4 load_logits(int row, int texel)      -inf past the end
//   float temperature(int row), int top_k(int row), float top_p(int row), and likewise the uvec2 seed and draw
//   void store_out(int row, int texel, ivec4 result)

#include "common.glsl"
#include "hooks.glsl"

#define EACH_TEXEL for (int texel = thread; texel < TEXELS; texel += THREADS)
#define EACH_LANE [[unroll]] for (int lane = 0; lane < 4; ++lane)

layout(local_size_x = THREADS) in;

const int DIGITS = 256;
const uint MASKED = 0x007fffffu;  // the rank of -inf

struct Draw {
  float score;
  int token;
  uint rank;
  float mass;  // of all the tokens that were drawn from
};

shared Draw draws[THREADS];
shared int counts[DIGITS];

int thread, row;

// Ordered as the logits are. A NaN is never drawn.
uint rank_of(float logit) {
  uint bits = floatBitsToUint(logit);
  return is_nan(logit) ? 0u : bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}

uint mixed(uint bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return bits ^ bits >> 16;
}

// Large noise comes from a small fraction, which a float holds finely.
float gumbel_noise(uvec2 stream, int token) {
  float fraction = (float(mixed(mixed(uint(token) + stream.x) ^ stream.y)) + 0.5) / 4294967296.0;
  return -log(-log1p(-min(fraction, 0.99999994)));
}

Draw better(Draw a, Draw b) {
  bool is_b = b.score > a.score || (b.score == a.score && b.token < a.token);
  return Draw(mix(a.score, b.score, is_b), mix(a.token, b.token, is_b), mix(a.rank, b.rank, is_b), a.mass + b.mass);
}

// Among the tokens of at least this rank. With no `coldness`, the score is the logit itself.
Draw draw_from(uint least, float largest, float coldness, uvec2 stream) {
  Draw best = Draw(-3.402823466e38, 0x7fffffff, 0u, 0.0);
  EACH_TEXEL {
    vec4 logits = load_logits(row, texel);
    EACH_LANE {
      Draw own = Draw(logits[lane], 4 * texel + lane, rank_of(logits[lane]), 0.0);
      if (own.rank >= least) {
        if (coldness > 0.0) {
          float scaled = max(-abs(own.score - largest) * coldness, -1e30);
          own.score = scaled + gumbel_noise(stream, own.token);
          own.mass = exp(scaled);
        }
        best = better(best, own);
      }
    }
  }
  draws[thread] = best;
  for (int distance = THREADS / 2; distance > 0; distance /= 2) {
    barrier();
    if (thread < distance) {
      draws[thread] = better(draws[thread], draws[thread + distance]);
    }
  }
  barrier();
  best = draws[0];
  barrier();  // the result has been read
  return best;
}

// The rank of the k-th largest logit.
uint kth_rank(int k) {
  uint prefix = 0u;
  for (int shift = 24; shift >= 0; shift -= 8) {
    for (int digit = thread; digit < DIGITS; digit += THREADS) {
      counts[digit] = 0;
    }
    barrier();  // the counts are cleared
    EACH_TEXEL {
      vec4 logits = load_logits(row, texel);
      EACH_LANE {
        uint head = rank_of(logits[lane]) >> shift;
        if (head >> 8 == prefix) {
          atomicAdd(counts[head & 255u], 1);
        }
      }
    }
    barrier();  // they are complete
    int digit = DIGITS - 1;
    for (; digit > 0 && counts[digit] < k; --digit) {
      k -= counts[digit];
    }
    prefix = prefix << 8 | uint(digit);
    barrier();  // they have been read
  }
  return prefix;
}

void main() {
  thread = int(gl_LocalInvocationID.x);
  row = min(workgroup_index(), ROWS - 1);
  uint least = MASKED + 1u;
  Draw chosen = draw_from(least, 0.0, 0.0, uvec2(0u));
  if (temperature(row) > 0.0 && is_finite(chosen.score)) {
    float largest = chosen.score;
    float coldness = 1.0 / max(temperature(row), 1e-30);
    uint first = mixed(mixed(seed(row).x) + seed(row).y);
    uvec2 stream = uvec2(mixed(first + draw(row).x), mixed(~first ^ draw(row).x));
    if (top_k(row) > 0) {
      least = max(least, kth_rank(top_k(row)));
    }
    chosen = draw_from(least, largest, coldness, stream);
    float nucleus = top_p(row) * chosen.mass;
    while (top_p(row) < 1.0 && chosen.rank != 0u) {
      Draw above = draw_from(chosen.rank + 1u, largest, coldness, stream);
      if (above.rank == 0u || above.mass < nucleus) {
        break;
      }
      chosen = above;
    }
  }
  if (thread == 0 && workgroup_index() < ROWS) {
    store_out(row, 0, ivec4(chosen.rank == 0u ? 0 : chosen.token));
  }
}
