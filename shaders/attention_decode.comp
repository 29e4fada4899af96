#version 450
#extension GL_GOOGLE_include_directive : require

// Attention for a few rows and many keys, where reading the cache is all the work. A workgroup takes TILE_ROWS rows,
// which are the query heads of one group, and every SPLITS-th block of keys, so that the filled front of a cache is
// shared out evenly. Each team of LANES invocations reads one quad of a block, unless it is hidden, and keeps a softmax
// of its own; the teams merge at the end. With several splits, attention_combine.comp finishes the job:
//
//   void store_partial(int texel, vec4 value)    for each row and split: WIDTH sums, then (largest, total)

#include "common.glsl"
#include "hooks.glsl"
#include "attention.glsl"

layout(local_size_x = THREADS) in;

const int TEAMS = THREADS / LANES;
const int DEPTH_EACH = (DEPTH + LANES - 1) / LANES, WIDTH_EACH = (WIDTH + LANES - 1) / LANES;

shared vec4 parts[TILE_ROWS * THREADS];  // of products, and at the end of results
shared float team_largest[TILE_ROWS * TEAMS], team_totals[TILE_ROWS * TEAMS];

void main() {
  int thread = int(gl_LocalInvocationID.x), lane = thread % LANES, team = thread / LANES;
  int batch = workgroup_index();
  int split = take_digit(batch, SPLITS);
  int first_row = take_digit(batch, ceil_divide(ROWS, TILE_ROWS)) * TILE_ROWS;
  // A spare workgroup has no rows, but it does not return ahead of a barrier.
  int rows = batch < BATCHES ? min(TILE_ROWS, ROWS - first_row) : 0;

  vec4 queries[TILE_ROWS][DEPTH_EACH], sums[TILE_ROWS][WIDTH_EACH];
  float largest[TILE_ROWS], totals[TILE_ROWS];
  [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
    [[unroll]] for (int j = 0; j < DEPTH_EACH; ++j) {
      queries[i][j] = vec4(0.0);
      if (i < rows && j * LANES + lane < DEPTH) {
        queries[i][j] = load_q(batch, first_row + i, j * LANES + lane);
      }
    }
    [[unroll]] for (int j = 0; j < WIDTH_EACH; ++j) {
      sums[i][j] = vec4(0.0);
    }
    largest[i] = LOWEST;
    totals[i] = 0.0;
  }

  for (int first_quad = split * TEAMS; first_quad < QUADS; first_quad += SPLITS * TEAMS) {
    int quad = first_quad + team;
    bool is_visible = false;
    [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
      if (i < rows && quad < QUADS) {
        bool is_hidden = hidden(batch, first_row + i, quad);
        is_visible = is_visible || !is_hidden;
      }
    }
    mat4 values[WIDTH_EACH];
    if (is_visible) {
      // A repeated last key has no weight. The values are asked for now, to arrive along with the keys.
      ivec4 at = min(4 * quad + ivec4(0, 1, 2, 3), KEYS - 1);
      [[unroll]] for (int j = 0; j < WIDTH_EACH; ++j) {
        int width = min(j * LANES + lane, WIDTH - 1);
        values[j] = mat4(load_v(batch, at.x, width), load_v(batch, at.y, width), load_v(batch, at.z, width),
                         load_v(batch, at.w, width));
      }
      vec4 products[TILE_ROWS];
      [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
        products[i] = vec4(0.0);
      }
      [[unroll]] for (int j = 0; j < DEPTH_EACH; ++j) {
        int depth = j * LANES + lane;
        if (DEPTH % LANES == 0 || depth < DEPTH) {
          mat4 keys = mat4(load_k(batch, at.x, depth), load_k(batch, at.y, depth), load_k(batch, at.z, depth),
                           load_k(batch, at.w, depth));
          [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
            products[i] += queries[i][j] * keys;
          }
        }
      }
      [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
        parts[i * THREADS + thread] = products[i];
      }
    }
    barrier();  // the parts are written

    [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
      if (is_visible && i < rows) {
        vec4 products = vec4(0.0);
        [[unroll]] for (int other = 0; other < LANES; ++other) {
          products += parts[i * THREADS + team * LANES + other];
        }
        vec4 scores = score(batch, first_row + i, quad, products);
        float shrink = raise(largest[i], largest_of(scores));
        vec4 p = weights(scores, largest[i]);
        totals[i] = totals[i] * shrink + sum_of(p);
        [[unroll]] for (int j = 0; j < WIDTH_EACH; ++j) {
          sums[i][j] = sums[i][j] * shrink + values[j] * p;
        }
      }
    }
    barrier();  // they have been read
  }

  [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
    if (lane == 0) {
      team_largest[i * TEAMS + team] = largest[i];
      team_totals[i * TEAMS + team] = totals[i];
    }
  }
  barrier();
  // Team i finishes row i.
  float shrinks[TEAMS], row_largest = LOWEST, row_total = 0.0;
  int first_texel = ((batch * ROWS + first_row + team) * SPLITS + split) * (WIDTH + 1);
  if (team < rows) {
    [[unroll]] for (int other = 0; other < TEAMS; ++other) {
      shrinks[other] = team_largest[team * TEAMS + other];
      row_largest = max(row_largest, shrinks[other]);
    }
    [[unroll]] for (int other = 0; other < TEAMS; ++other) {
      shrinks[other] = weight(shrinks[other], row_largest);
      row_total += team_totals[team * TEAMS + other] * shrinks[other];
    }
#if SPLITS > 1
    if (lane == 0) {
      store_partial(first_texel + WIDTH, vec4(row_largest, row_total, 0.0, 0.0));
    }
#endif
  }
  [[unroll]] for (int j = 0; j < WIDTH_EACH; ++j) {
    if (j > 0) {
      barrier();  // the last parts have been read
    }
    [[unroll]] for (int i = 0; i < TILE_ROWS; ++i) {
      parts[i * THREADS + thread] = sums[i][j];
    }
    barrier();
    int width = j * LANES + lane;
    if (team < rows && width < WIDTH) {
      vec4 sum = vec4(0.0);
      [[unroll]] for (int other = 0; other < TEAMS; ++other) {
        sum += parts[team * THREADS + other * LANES + lane] * shrinks[other];
      }
#if SPLITS > 1
      store_partial(first_texel + width, sum);
#else
      store_out(batch, first_row + team, width, normalized(sum, row_total));
#endif
    }
  }
}
