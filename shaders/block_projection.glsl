// The last phase of block.comp: the 1x1 convolution of `filtered`. An invocation keeps the sums of
// PROJECTION_PIXELS pixels and PROJECTION_TEXELS texels of output channels from one chunk to the next.

const int PROJECTION_SUMS = PROJECTION_PIXELS * PROJECTION_TEXELS;
const int PROJECTION_GROUPS = TILE_PIXELS / PROJECTION_PIXELS;
const int PROJECTION_THREADS = PROJECTION_GROUPS * (OUTPUTS / PROJECTION_TEXELS);

int first_output() {
  return small_quotient(int(gl_LocalInvocationID.x), PROJECTION_GROUPS) * PROJECTION_TEXELS;
}

int projected_slot(int i) {
  int thread = int(gl_LocalInvocationID.x);
  return thread + (i - small_quotient(thread, PROJECTION_GROUPS)) * PROJECTION_GROUPS;
}

void add_channel(int channel, int slot, int matrix, inout FACTORS sums[PROJECTION_SUMS]) {
  FACTORS inputs[PROJECTION_PIXELS];
  [[unroll]] for (int i = 0; i < PROJECTION_PIXELS; ++i) {
    inputs[i] = filtered[slot + i * PROJECTION_GROUPS];
  }
  [[unroll]] for (int j = 0; j < PROJECTION_TEXELS; ++j) {
    [[unroll]] for (int lane = 0; lane < 4; ++lane) {
      FACTORS weight = load_weight(channel, matrix + j, lane);
      [[unroll]] for (int i = 0; i < PROJECTION_PIXELS; ++i) {
        sums[i * PROJECTION_TEXELS + j] = fma(FACTORS(inputs[i][lane]), weight, sums[i * PROJECTION_TEXELS + j]);
      }
    }
  }
}

// With the first step outside the loop, sums that start from zero need no clearing.
void add_channels(int first_channel, inout FACTORS sums[PROJECTION_SUMS]) {
  int slot = projected_slot(0);
  int matrix = PROJECTION_WEIGHTS + first_output();
  add_channel(first_channel, slot, matrix, sums);
  [[dont_unroll]] for (int in_chunk = 1; in_chunk < CHUNK; ++in_chunk) {
    slot += FILTERED_STRIDE;
    add_channel(first_channel + in_chunk, slot, matrix, sums);
  }
}

void project_chunk(int first_channel, inout vec4 sums[PROJECTION_SUMS]) {
  if (gl_LocalInvocationID.x >= PROJECTION_THREADS) {
    return;
  }
#if HALF
  FACTORS partials[PROJECTION_SUMS];
  [[unroll]] for (int k = 0; k < PROJECTION_SUMS; ++k) {
    partials[k] = FACTORS(0.0);
  }
  add_channels(first_channel, partials);
  [[unroll]] for (int k = 0; k < PROJECTION_SUMS; ++k) {
    sums[k] += vec4(partials[k]);
  }
#else
  add_channels(first_channel, sums);
#endif
}

void store_projection(Tile tile, vec4 sums[PROJECTION_SUMS]) {
  if (gl_LocalInvocationID.x >= PROJECTION_THREADS) {
    return;
  }
  [[unroll]] for (int i = 0; i < PROJECTION_PIXELS; ++i) {
    int pixel = small_quotient(projected_slot(i), PATCHES);
    ivec2 corner = locate_patch(projected_slot(i) - pixel * PATCHES);
    int down = small_quotient(pixel, PATCH_WIDTH);
    int row = tile.row + corner.x + down;
    int column = tile.column + corner.y + pixel - down * PATCH_WIDTH;
    if (OVERHANGS == 0 || (row < HEIGHT && column < WIDTH)) {
      [[unroll]] for (int j = 0; j < PROJECTION_TEXELS; ++j) {
        store_out(tile.line, row, column, first_output() + j, sums[i * PROJECTION_TEXELS + j]);
      }
    }
  }
}
