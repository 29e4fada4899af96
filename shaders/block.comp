#version 450
#extension GL_GOOGLE_include_directive : require

// A depthwise convolution with the 1x1 convolution before it (the expansion), the one after it (the projection), or
// both. What passes between them stays in shared memory.
//
// A workgroup owns a tile of output pixels, and takes the hidden channels a chunk at a time: it expands the halo under
// the tile, filters that, and adds its projection to sums in fp32. Without a projection, each chunk has a workgroup.
// Channels count texels. The input's rows and columns count the padding, as in depthwise.glsl.
//
//   ivec4 locate_tile(int workgroup)                               its line, row, column and chunk
//   PLACE input_place(int line, int row, int column, int channel)
//   FACTORS read_input(PLACE place)
//   FACTORS load_weight(int hidden, int matrix, int lane)          from the 4x4 matrices of one hidden texel
//   FACTORS finish_expansion(int line, int row, int column, int channel, EXPANSION_SUM result)
//   FACTORS finish_filter(int line, int row, int column, int channel, WINDOW_SUM result)
//   void store_out(int line, int row, int column, int channel, result)

#include "common.glsl"
#include "hooks.glsl"

layout(local_size_x = THREADS) in;

const int TILE_PIXELS = TILE_HEIGHT * TILE_WIDTH;
const int HALO_HEIGHT = (TILE_HEIGHT - 1) * ROW_STRIDE + (WINDOW_HEIGHT - 1) * ROW_DILATION + 1;
const int HALO_WIDTH = (TILE_WIDTH - 1) * COLUMN_STRIDE + (WINDOW_WIDTH - 1) * COLUMN_DILATION + 1;

struct Tile {
  int line;
  int row;
  int column;
};

// For a value below 2048 and a divisor below 512. A general division costs several times as much.
int small_quotient(int value, int divisor) {
  return ((value & 2047) * ((1 << 20) / divisor + int((divisor & (divisor - 1)) != 0))) >> 20;
}

// The spare lanes of a tensor's last texel hold anything, and must not reach a sum over channels.
FACTORS without_spare_lanes(FACTORS texel, int channel, int lanes) {
  return mix(FACTORS(0.0), texel, lessThan(ivec4(0, 1, 2, 3), ivec4(lanes - 4 * channel)));
}

// The window's taps, and after them the biases.
FACTORS load_tap(int tap, int channel) {
  return load_weight(channel, TAP_WEIGHTS + (tap >> 2), tap & 3);
}

#if EXPANDS
// An odd stride spreads a pixel's channels over the banks.
const int EXPANDED_STRIDE = HALO_HEIGHT * HALO_WIDTH | 1;
shared FACTORS expanded[CHUNK * EXPANDED_STRIDE];
#define WINDOW_PLACE int
#define WINDOW_ROW_STEP HALO_WIDTH
#define WINDOW_COLUMN_STEP 1
#define read_window(place) expanded[place]
#include "block_expansion.glsl"
#else
#define WINDOW_PLACE PLACE
#define WINDOW_ROW_STEP ROW_STEP
#define WINDOW_COLUMN_STEP COLUMN_STEP
#define read_window read_input
#endif

#include "depthwise.glsl"

const int PATCHES = TILE_PIXELS / PATCH_PIXELS;

// The row and column in the tile at which a patch starts.
ivec2 locate_patch(int number) {
  int row = small_quotient(number, TILE_WIDTH / PATCH_WIDTH);
  return ivec2(row * PATCH_HEIGHT, number * PATCH_WIDTH - row * TILE_WIDTH);
}

#if PROJECTS
// For each channel, the first pixel of every patch, then the second, and so on.
const int FILTERED_STRIDE = TILE_PIXELS | 1;
shared FACTORS filtered[CHUNK * FILTERED_STRIDE];
#include "block_projection.glsl"
#endif

// FILTER_SPLIT invocations share out the channels of a patch.
void filter_chunk(Tile tile, int first_channel) {
  int thread = int(gl_LocalInvocationID.x);
  int number = small_quotient(thread, FILTER_SPLIT);
  if (number >= PATCHES) {
    return;
  }
  int down = locate_patch(number).x;
  int across = locate_patch(number).y;
  int top = (tile.row + down) * ROW_STRIDE;
  int left = (tile.column + across) * COLUMN_STRIDE;
#if EXPANDS
  int corner = down * ROW_STRIDE * HALO_WIDTH + across * COLUMN_STRIDE;
  const int channel_step = EXPANDED_STRIDE;
#else
  PLACE corner = input_place(tile.line, top, left, first_channel);
  PLACE channel_step = CHANNEL_STEP;
#endif

#if FILTER_SPLIT < CHUNK
  [[dont_unroll]]
#endif
  for (int round = 0; round < CHUNK; round += FILTER_SPLIT) {
    int in_chunk = round + thread - number * FILTER_SPLIT;
    int channel = first_channel + in_chunk;
#if FILTER_STARTS_FROM_BIAS
    WINDOW_SUM start = load_tap(FILTER_BIAS, channel);
#else
    WINDOW_SUM start = WINDOW_SUM(0.0);
#endif
    WINDOW_SUM sums[PATCH_PIXELS];
    [[unroll]] for (int pixel = 0; pixel < PATCH_PIXELS; ++pixel) {
      sums[pixel] = start;
    }
    add_window(corner + in_chunk * channel_step, top, left, 0, channel, sums);

    [[unroll]] for (int pixel = 0; pixel < PATCH_PIXELS; ++pixel) {
      int y = down + pixel / PATCH_WIDTH;
      int x = across + pixel % PATCH_WIDTH;
#if PROJECTS
      FACTORS texel = finish_filter(tile.line, min(tile.row + y, HEIGHT - 1), min(tile.column + x, WIDTH - 1), channel, sums[pixel]);
#if HIDDEN_LANES % 4 != 0
      texel = without_spare_lanes(texel, channel, HIDDEN_LANES);
#endif
      filtered[in_chunk * FILTERED_STRIDE + pixel * PATCHES + number] = texel;
#else
      if (OVERHANGS == 0 || (tile.row + y < HEIGHT && tile.column + x < WIDTH)) {
        store_out(tile.line, tile.row + y, tile.column + x, channel, sums[pixel]);
      }
#endif
    }
  }
}

void main() {
  if (workgroup_index() >= WORKGROUPS) {
    return;
  }
  ivec4 located = locate_tile(workgroup_index());
  Tile tile = Tile(located.x, located.y * TILE_HEIGHT, located.z * TILE_WIDTH);
#if EXPANDS
  HaloPixels pixels = prepare_expansion(tile);
#endif

#if PROJECTS
  vec4 sums[PROJECTION_SUMS];
  [[unroll]] for (int i = 0; i < PROJECTION_SUMS; ++i) {
    sums[i] = vec4(0.0);
  }
  [[dont_unroll]] for (int first_channel = 0; first_channel < HIDDEN; first_channel += CHUNK) {
#if EXPANDS
    expand_chunk(tile, pixels, first_channel);
#endif
    barrier();
    filter_chunk(tile, first_channel);
    barrier();
    project_chunk(first_channel, sums);
  }
  store_projection(tile, sums);
#else
  expand_chunk(tile, pixels, located.w * CHUNK);
  barrier();
  filter_chunk(tile, located.w * CHUNK);
#endif
}
