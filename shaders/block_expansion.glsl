// The first phase of block.comp: the 1x1 convolution of the halo's pixels, into `expanded`.
//
// Only a region of the halo can lie in the image. An invocation takes EXPANSION_PIXELS of that region's
// pixels, and shares out their channels with EXPANSION_SPLIT - 1 others, EXPANSION_TEXELS at a time.

#if HALF && EXPANSION_RUN < DEPTH
#define EXPANSION_WIDENS 1
#define EXPANSION_SUM vec4
#else
#define EXPANSION_WIDENS 0
#define EXPANSION_SUM FACTORS
#endif

const int EXPANSION_SUMS = EXPANSION_PIXELS * EXPANSION_TEXELS;
const int EXPANSION_GROUPS = (REGION_HEIGHT * REGION_WIDTH + EXPANSION_PIXELS - 1) / EXPANSION_PIXELS;

struct HaloPixels {
  PLACE places[EXPANSION_PIXELS];
  int slots[EXPANSION_PIXELS];  // in `expanded`; negative outside the halo or the image
};

int expansion_group() {
  return small_quotient(int(gl_LocalInvocationID.x), EXPANSION_SPLIT);
}

// Padding is zero after the epilogue, so it is written here and never again.
HaloPixels prepare_expansion(Tile tile) {
  int top = tile.row * ROW_STRIDE;
  int left = tile.column * COLUMN_STRIDE;
  if (top < FIRST_ROW || top + HALO_HEIGHT > END_ROW || left < FIRST_COLUMN || left + HALO_WIDTH > END_COLUMN) {
    [[unroll]] for (int first = 0; first < expanded.length(); first += THREADS) {
      int slot = first + int(gl_LocalInvocationID.x);
      if (first + THREADS <= expanded.length() || slot < expanded.length()) {
        expanded[slot] = FACTORS(0.0);
      }
    }
  }
  barrier();

  ivec2 first = max(ivec2(top, left), ivec2(FIRST_ROW, FIRST_COLUMN));
  ivec2 size = min(ivec2(top + HALO_HEIGHT, left + HALO_WIDTH), ivec2(END_ROW, END_COLUMN)) - first;
  PLACE first_place = input_place(tile.line, min(first.x, END_ROW - 1), min(first.y, END_COLUMN - 1), 0);
  int first_slot = (first.x - top) * HALO_WIDTH + first.y - left;

  HaloPixels pixels;
  [[unroll]] for (int i = 0; i < EXPANSION_PIXELS; ++i) {
    // Pixels that lie whole rows apart share the division.
    int pixel = expansion_group() + i * EXPANSION_GROUPS % REGION_WIDTH;
    int carry = small_quotient(pixel, REGION_WIDTH);
    ivec2 offset = ivec2(carry + i * EXPANSION_GROUPS / REGION_WIDTH, pixel - carry * REGION_WIDTH);
    bvec2 is_inside = lessThan(offset, size);
    pixels.slots[i] = mix(-1, first_slot + offset.x * HALO_WIDTH + offset.y, all(is_inside));
    offset = mix(ivec2(0), offset, is_inside);
    pixels.places[i] = first_place + offset.y * COLUMN_STEP + offset.x * ROW_STEP;
  }
  return pixels;
}

void add_depth(HaloPixels pixels, int channel, int depth, inout FACTORS sums[EXPANSION_SUMS]) {
  FACTORS inputs[EXPANSION_PIXELS];
  [[unroll]] for (int i = 0; i < EXPANSION_PIXELS; ++i) {
    inputs[i] = read_input(pixels.places[i] + depth * CHANNEL_STEP);
#if DEPTH_LANES % 4 != 0
    inputs[i] = without_spare_lanes(inputs[i], depth, DEPTH_LANES);
#endif
  }
  [[unroll]] for (int j = 0; j < EXPANSION_TEXELS; ++j) {
    [[unroll]] for (int lane = 0; lane < 4; ++lane) {
      FACTORS weight = load_weight(channel + j, depth, lane);
      [[unroll]] for (int i = 0; i < EXPANSION_PIXELS; ++i) {
        sums[i * EXPANSION_TEXELS + j] = fma(FACTORS(inputs[i][lane]), weight, sums[i * EXPANSION_TEXELS + j]);
      }
    }
  }
}

// With the first step outside the loop, the sums' starting values need no copying.
void add_depths(HaloPixels pixels, int channel, int first, int end, inout FACTORS sums[EXPANSION_SUMS]) {
  add_depth(pixels, channel, first, sums);
  [[dont_unroll]] for (int depth = first + 1; depth < end; ++depth) {
    add_depth(pixels, channel, depth, sums);
  }
}

void expand_chunk(Tile tile, HaloPixels pixels, int first_channel) {
  if (gl_LocalInvocationID.x >= EXPANSION_GROUPS * EXPANSION_SPLIT) {
    return;
  }
#if EXPANSION_SPLIT * EXPANSION_TEXELS < CHUNK
  [[dont_unroll]]
#endif
  for (int round = 0; round < CHUNK; round += EXPANSION_SPLIT * EXPANSION_TEXELS) {
    int in_chunk = round + (int(gl_LocalInvocationID.x) - expansion_group() * EXPANSION_SPLIT) * EXPANSION_TEXELS;
    int channel = first_channel + in_chunk;
    EXPANSION_SUM sums[EXPANSION_SUMS];
    [[unroll]] for (int k = 0; k < EXPANSION_SUMS; ++k) {
#if EXPANSION_STARTS_FROM_BIAS
      sums[k] = load_tap(EXPANSION_BIAS, channel + k % EXPANSION_TEXELS);
#else
      sums[k] = EXPANSION_SUM(0.0);
#endif
    }
#if EXPANSION_WIDENS
    [[dont_unroll]] for (int first = 0; first < DEPTH; first += EXPANSION_RUN) {
      FACTORS partials[EXPANSION_SUMS];
      [[unroll]] for (int k = 0; k < EXPANSION_SUMS; ++k) {
        partials[k] = FACTORS(0.0);
      }
      add_depths(pixels, channel, first, min(first + EXPANSION_RUN, DEPTH), partials);
      [[unroll]] for (int k = 0; k < EXPANSION_SUMS; ++k) {
        sums[k] += vec4(partials[k]);
      }
    }
#else
    add_depths(pixels, channel, 0, DEPTH, sums);
#endif

    [[unroll]] for (int i = 0; i < EXPANSION_PIXELS; ++i) {
      int slot = pixels.slots[i];
      if (slot >= 0) {
        int down = small_quotient(slot, HALO_WIDTH);
        int row = tile.row * ROW_STRIDE + down;
        int column = tile.column * COLUMN_STRIDE + slot - down * HALO_WIDTH;
        [[unroll]] for (int j = 0; j < EXPANSION_TEXELS; ++j) {
          FACTORS texel = finish_expansion(tile.line, row, column, channel + j, sums[i * EXPANSION_TEXELS + j]);
          expanded[(in_chunk + j) * EXPANDED_STRIDE + slot] = texel;
        }
      }
    }
  }
}
