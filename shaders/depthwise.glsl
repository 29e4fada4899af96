// Slides a depthwise window over a patch of neighbouring outputs of four channels. A piece of the
// window is unrolled, so that each texel under it is loaded once; the pieces are a loop.
//
// Rows and columns count the padding. The input lies in [FIRST_ROW, END_ROW) and [FIRST_COLUMN, END_COLUMN),
// and only the margins of a piece's span can lie outside that. The including shader provides:
//
//   FACTORS read_window(WINDOW_PLACE place)   places are WINDOW_ROW_STEP and WINDOW_COLUMN_STEP apart
//   FACTORS load_tap(int tap, int channel)

#if WIDENS
#define WINDOW_SUM vec4
#else
#define WINDOW_SUM FACTORS
#endif

const int PATCH_PIXELS = PATCH_HEIGHT * PATCH_WIDTH;
const int SPAN_HEIGHT = (PATCH_HEIGHT - 1) * ROW_STRIDE + (PIECE_HEIGHT - 1) * ROW_DILATION + 1;
const int SPAN_WIDTH = (PATCH_WIDTH - 1) * COLUMN_STRIDE + (PIECE_WIDTH - 1) * COLUMN_DILATION + 1;

// Whether one of `taps` taps lies this far from the first.
bool is_tap(int distance, int dilation, int taps) {
  return distance >= 0 && distance < taps * dilation && distance % dilation == 0;
}

// `corner` is the place of row `top` and column `left`, even if that is padding.
void add_piece(WINDOW_PLACE corner, int top, int left, int first_tap, int channel, inout FACTORS sums[PATCH_PIXELS]) {
  WINDOW_PLACE column_offsets[SPAN_WIDTH];
  bool is_column_inside[SPAN_WIDTH];
  [[unroll]] for (int x = 0; x < SPAN_WIDTH; ++x) {
    int nearest = x;
    if (x < LEFT_MARGIN) {
      nearest = max(nearest, FIRST_COLUMN - left);
    }
    if (x >= SPAN_WIDTH - RIGHT_MARGIN) {
      nearest = min(nearest, END_COLUMN - 1 - left);
    }
    is_column_inside[x] = nearest == x;
    column_offsets[x] = nearest * WINDOW_COLUMN_STEP;
  }

  FACTORS weights[PIECE_HEIGHT][PIECE_WIDTH];
  [[unroll]] for (int y = 0; y < SPAN_HEIGHT; ++y) {
    if (is_tap(y, ROW_DILATION, PIECE_HEIGHT)) {
      [[unroll]] for (int tap = 0; tap < PIECE_WIDTH; ++tap) {
        weights[y / ROW_DILATION][tap] = load_tap(first_tap + y / ROW_DILATION * WINDOW_WIDTH + tap, channel);
      }
    }
    bool is_below_top = y >= TOP_MARGIN || top + y >= FIRST_ROW;
    bool is_above_bottom = y < SPAN_HEIGHT - BOTTOM_MARGIN || top + y < END_ROW;
    if (is_below_top && is_above_bottom) {
      [[unroll]] for (int x = 0; x < SPAN_WIDTH; ++x) {
        FACTORS texel = mix(FACTORS(0.0), read_window(corner + column_offsets[x]), bvec4(is_column_inside[x]));
        [[unroll]] for (int pixel = 0; pixel < PATCH_PIXELS; ++pixel) {
          int down = y - pixel / PATCH_WIDTH * ROW_STRIDE;
          int across = x - pixel % PATCH_WIDTH * COLUMN_STRIDE;
          if (is_tap(down, ROW_DILATION, PIECE_HEIGHT) && is_tap(across, COLUMN_DILATION, PIECE_WIDTH)) {
            sums[pixel] = fma(texel, weights[down / ROW_DILATION][across / COLUMN_DILATION], sums[pixel]);
          }
        }
      }
    }
    corner += WINDOW_ROW_STEP;
  }
}

void add_window(WINDOW_PLACE corner, int top, int left, int first_tap, int channel, inout WINDOW_SUM sums[PATCH_PIXELS]) {
#if PIECE_HEIGHT < WINDOW_HEIGHT
  [[dont_unroll]]
#endif
  for (int tap_row = 0; tap_row < WINDOW_HEIGHT; tap_row += PIECE_HEIGHT) {
#if PIECE_WIDTH < WINDOW_WIDTH
    [[dont_unroll]]
#endif
    for (int tap_column = 0; tap_column < WINDOW_WIDTH; tap_column += PIECE_WIDTH) {
      int down = tap_row * ROW_DILATION;
      int across = tap_column * COLUMN_DILATION;
      WINDOW_PLACE place = corner + down * WINDOW_ROW_STEP + across * WINDOW_COLUMN_STEP;
      int tap = first_tap + tap_row * WINDOW_WIDTH + tap_column;
#if WIDENS
      FACTORS partials[PATCH_PIXELS];
      [[unroll]] for (int pixel = 0; pixel < PATCH_PIXELS; ++pixel) {
        partials[pixel] = FACTORS(0.0);
      }
      add_piece(place, top + down, left + across, tap, channel, partials);
      [[unroll]] for (int pixel = 0; pixel < PATCH_PIXELS; ++pixel) {
        sums[pixel] += vec4(partials[pixel]);
      }
#else
      add_piece(place, top + down, left + across, tap, channel, sums);
#endif
    }
  }
}
