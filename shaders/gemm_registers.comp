#version 450
#extension GL_GOOGLE_include_directive : require

// A matrix product from a tile of registers: the kernel for phones, Apple's GPUs, software drivers and the floor.
// Columns and depth count texels, a strip is TILE_COLUMNS columns, and a tap is one position of a window.
// A team is the SLICES invocations that share out the depth of one tile.
// The hooks follow the loop nest: each computes what the loops inside it share.
//
//   PlaceA locate_a(int batch, int row, int tap)
//   bool is_inside(PlaceA place)               false on padding, where load_a gives anything
//   FACTORS load_a(PlaceA place, int depth)
//   PlaceB locate_b(int batch, int tap, int strip)
//   FACTORS[BLOCK] load_b(PlaceB place, int depth)   [k * TILE_COLUMNS + j] is column j at depth k
//   vec4 load_last_a(int batch, int row, int tap)    if LAST_LANES: the texel after the DEPTH whole ones
//   FACTORS[BLOCK] load_last_b(int batch, int tap, int strip)
//   void store_out(int batch, int row, int column, vec4 result)
//
// With BITS, the weights are quantized, each chunk has one scale, and these stand in place of load_b:
//
//   ivec4[TILE_COLUMNS] load_words(PlaceB place, int word)
//   vec4[TILE_COLUMNS] load_scales(PlaceB place, int word), and load_zeros alike

#include "common.glsl"

#define BLOCK (4 * TILE_COLUMNS)
#define TEAMS (THREADS / SLICES)

#include "hooks.glsl"
#if BITS
#include "packed.glsl"
#endif

#define EACH_ROW [[unroll]] for (int i = 0; i < TILE_ROWS; ++i)
#define EACH_COLUMN [[unroll]] for (int j = 0; j < TILE_COLUMNS; ++j)

layout(local_size_x = THREADS) in;

vec4 sums[TILE_ROWS][TILE_COLUMNS];

struct Tile {
  int batch, first_row, strip;
  bool exists;
};

// As take_digit(), where `reciprocal` is 2^30 / radix, rounded up.
int take_digit(inout int value, int radix, int reciprocal) {
#if HAS_RECIPROCALS
  int digit = value;
  value = multiply_high(4 * value, reciprocal);
  return digit - value * radix;
#else
  return take_digit(value, radix);
#endif
}

// Strips count fastest, then bands of rows. With UNIFORM, a workgroup has one strip, and a band for each team.
Tile locate_tile(int team) {
  int rest = UNIFORM != 0 ? workgroup_index() : workgroup_index() * TEAMS + team;
  int strip = take_digit(rest, STRIPS, STRIPS_RECIPROCAL);
#if HAS_BATCHES
  int band = take_digit(rest, BANDS, BANDS_RECIPROCAL);
  int batch = rest;
#else
  int band = rest;
  int batch = 0;
#endif
  int first_row = (UNIFORM != 0 ? band * TEAMS + team : band) * TILE_ROWS;
  return Tile(batch, first_row, strip, first_row < ROWS && (HAS_BATCHES == 0 || batch < BATCHES));
}

int row_of(Tile tile, int i) {
  return i == 0 ? tile.first_row : min(tile.first_row + i, ROWS - 1);
}

#if HAS_WHOLE_TEXELS
#if BITS
// Each weight is unpacked once for all the rows. The chunk adds up in fp16, and takes its scale as it joins the sums.
void add_chunk(PlaceA place_a[TILE_ROWS], PlaceB place_b, int first, int end) {
  const float range = float(1 << BITS);
  int first_word = first >> (WORD_TEXELS - 1);
  vec4 zeros[TILE_COLUMNS] = load_zeros(place_b, first_word);
  f16vec4 chunk[TILE_ROWS][TILE_COLUMNS];
  EACH_ROW EACH_COLUMN chunk[i][j] = f16vec4(0.0);
  // A short tile is for a GPU with few registers, which has no room for a whole word's activations either.
  const int step = TILE_ROWS >= 8 ? WORD_TEXELS : 1;
  [[dont_unroll]] for (int depth = first; depth < end; depth += step) {
    ivec4 words[TILE_COLUMNS] = load_words(place_b, depth >> (WORD_TEXELS - 1));
    if (step < WORD_TEXELS) {
      EACH_COLUMN words[j] >>= 4 * (depth & 1);
    }
    [[unroll]] for (int texel = 0; texel < step; ++texel) {
      f16vec4 a[TILE_ROWS];
      EACH_ROW a[i] = load_a(place_a[i], depth + texel);
      [[unroll]] for (int k = 0; k < 4; ++k) {
        EACH_COLUMN {
          f16vec4 b = f16vec4(field_fractions(words[j], 4 * texel + k));
#if HAS_ZERO_B
          b -= f16vec4(zeros[j] / range);
#endif
          EACH_ROW chunk[i][j] = fma(f16vec4(a[i][k]), b, chunk[i][j]);
        }
      }
    }
  }
  vec4 scales[TILE_COLUMNS] = load_scales(place_b, first_word);
  EACH_ROW EACH_COLUMN {
    vec4 widened = vec4(mix(f16vec4(0.0), chunk[i][j], bvec4(is_inside(place_a[i]))));
    sums[i][j] = fma(widened, scales[j] * range, sums[i][j]);
  }
}
#elif HALF
// A chunk of a few dozen products adds up in fp16, and then joins the sums in fp32.
void add_chunk(PlaceA place_a[TILE_ROWS], PlaceB place_b, int first, int end) {
  f16vec4 chunk[TILE_ROWS][TILE_COLUMNS];
  EACH_ROW EACH_COLUMN chunk[i][j] = f16vec4(0.0);
  [[dont_unroll]] for (int depth = first; depth < end; ++depth) {
    f16vec4 a[TILE_ROWS];
    EACH_ROW a[i] = load_a(place_a[i], depth);
    f16vec4 b[BLOCK] = load_b(place_b, depth);
    [[unroll]] for (int k = 0; k < 4; ++k) {
      EACH_ROW EACH_COLUMN chunk[i][j] = fma(f16vec4(a[i][k]), b[k * TILE_COLUMNS + j], chunk[i][j]);
    }
  }
  // Padding is dropped here, so that it costs the loop nothing.
  EACH_ROW EACH_COLUMN {
    vec4 widened = vec4(mix(f16vec4(0.0), chunk[i][j], bvec4(is_inside(place_a[i]))));
    sums[i][j] = ONE_CHUNK != 0 ? widened : sums[i][j] + widened;
  }
}
#endif

#if HALF
void add_tap(PlaceA place_a[TILE_ROWS], PlaceB place_b, int first, int end) {
#if ONE_CHUNK
  add_chunk(place_a, place_b, first, end);
#else
  [[dont_unroll]] for (; first < end; first += CHUNK) {
    add_chunk(place_a, place_b, first, min(first + CHUNK, end));
  }
#endif
}
#else
void add_tap(PlaceA place_a[TILE_ROWS], PlaceB place_b, int first, int end) {
  [[dont_unroll]] for (int depth = first; depth < end; ++depth) {
    vec4 a[TILE_ROWS];
    EACH_ROW a[i] = mix(vec4(0.0), load_a(place_a[i], depth), bvec4(is_inside(place_a[i])));
    vec4 b[BLOCK] = load_b(place_b, depth);
    [[unroll]] for (int k = 0; k < 4; ++k) {
      EACH_ROW EACH_COLUMN sums[i][j] = fma(vec4(a[i][k]), b[k * TILE_COLUMNS + j], sums[i][j]);
    }
  }
}
#endif

void add_whole_texels(Tile tile, int slice) {
  int first = slice * SLICE_DEPTH;
  int end = SLICES > 1 ? min(first + SLICE_DEPTH, DEPTH) : DEPTH;
  for (int tap = 0; tap < TAPS; ++tap) {
    PlaceA place_a[TILE_ROWS];
    // Each tap finds its pixels anew. A driver that kept their coordinates would run short of registers, so the row
    // seems to depend on the tap.
    EACH_ROW place_a[i] = locate_a(tile.batch, row_of(tile, i) + (tap >> 30), tap);
    add_tap(place_a, locate_b(tile.batch, tap, tile.strip), first, end);
  }
}
#endif

#if LAST_LANES
void add_last_texel(Tile tile, int slice) {
  for (int tap = slice; tap < LAST_TAPS; tap += SLICES) {
    FACTORS b[BLOCK] = load_last_b(tile.batch, tap, tile.strip);
    EACH_ROW {
      vec4 a = load_last_a(tile.batch, row_of(tile, i), tap);
      [[unroll]] for (int k = 0; k < LAST_LANES; ++k) {
        EACH_COLUMN sums[i][j] = fma(vec4(a[k]), vec4(b[k * TILE_COLUMNS + j]), sums[i][j]);
      }
    }
  }
}
#endif

void store_texel(Tile tile, int i, int j, vec4 result) {
  int column = tile.strip * TILE_COLUMNS + j;
  if ((i == 0 || tile.first_row + i < ROWS) && (WHOLE_STRIPS != 0 || j == 0 || column < COLUMNS)) {
    store_out(tile.batch, tile.first_row + i, column, result);
  }
}

#if SLICES > 1
#if SUMS_IN_HALF
#define PARTIAL f16vec4
#else
#define PARTIAL vec4
#endif
shared PARTIAL partials[TILE_ROWS * TILE_COLUMNS * THREADS];

// The slices add up in a fixed order, and share out the epilogue.
void store_tile(Tile tile, int team, int slice) {
  EACH_ROW EACH_COLUMN partials[(i * TILE_COLUMNS + j) * THREADS + gl_LocalInvocationID.x] = PARTIAL(sums[i][j]);
  barrier();
  [[dont_unroll]] for (uint texel = uint(slice); texel < TILE_ROWS * TILE_COLUMNS && tile.exists; texel += SLICES) {
    vec4 sum = vec4(partials[texel * THREADS + team]);
    [[unroll]] for (int other = 1; other < SLICES; ++other) {
      sum += vec4(partials[texel * THREADS + other * TEAMS + team]);
    }
    store_texel(tile, int(texel / TILE_COLUMNS), int(texel % TILE_COLUMNS), sum);
  }
}
#else
void store_tile(Tile tile, int team, int slice) {
  if (tile.exists) {
    EACH_ROW EACH_COLUMN store_texel(tile, i, j, sums[i][j]);
  }
}
#endif

void main() {
  int team = SLICES > 1 ? int(gl_LocalInvocationID.x % TEAMS) : int(gl_LocalInvocationID.x);
  int slice = SLICES > 1 ? int(gl_LocalInvocationID.x / TEAMS) : 0;
  Tile tile = locate_tile(team);
  if (SLICES == 1 && !tile.exists) {
    return;
  }
  EACH_ROW EACH_COLUMN sums[i][j] = vec4(0.0);
  if (SLICES == 1 || tile.exists) {
#if HAS_WHOLE_TEXELS
    add_whole_texels(tile, slice);
#endif
#if LAST_LANES
    add_last_texel(tile, slice);
#endif
  }
  store_tile(tile, team, slice);
}
