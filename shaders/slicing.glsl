// Reads a slice of a tensor seen as [outer, position, inner] texels, where position runs along the
// sliced dimension. If that is the packed one (ALONG_PACKED), it counts texels and inner is 0.
//
//   TEXEL load_source(int outer, int position, int inner)

TEXEL read_slice(int outer, int position, int inner, int start, int step) {
#if ALONG_PACKED
  int first = start + 4 * position * step;
  TEXEL result = load_source(outer, first >> 2, 0);
  if (step == 1) {
    if ((start & 3) != 0) {
      // The four elements straddle two texels.
      TEXEL low = result;
      TEXEL high = load_source(outer, min(first + 3, SOURCE_LENGTH - 1) >> 2, 0);
      if ((start & 3) == 1) {
        result = TEXEL(low[1], low[2], low[3], high[0]);
      } else if ((start & 3) == 2) {
        result = TEXEL(low[2], low[3], high[0], high[1]);
      } else {
        result = TEXEL(low[3], high[0], high[1], high[2]);
      }
    }
  } else {
    [[unroll]] for (int lane = 0; lane < 4; ++lane) {
      int element = min(first + lane * step, SOURCE_LENGTH - 1);
      TEXEL texel = load_source(outer, element >> 2, 0);
      result[lane] = texel[element & 3];
    }
  }
  return result;
#else
  return load_source(outer, start + position * step, inner);
#endif
}
