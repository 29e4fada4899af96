// The loader of the kernels that stage tiles in shared memory. A workgroup owns TILE_ROWS rows by
// TILE_COLUMNS texels of the result, and one of SPLITS slices of the depth, TILE_DEPTH units at a time.
// A unit of depth is one STAGED, which is 16 bytes: four floats or eight halves.
// The next tiles wait in registers while the current ones are multiplied, which hides their latency.
//
//   Row locate_row(int batch, int row), and Column locate_column(int batch, int column)
//   STAGED load_a(Row row, int depth)
//   STAGED[4] load_b(Column column, int depth)     a block: one unit of depth by four columns
//   void store_out(int batch, int row, int column, vec4 result)
//   void store_partial(int batch, int row, int column, vec4 result)   if MAY_SPLIT; batch counts on through the slices
//
// The shader supplies these, whose arguments count within the tile:
//
//   void stage_a(int row, int depth, STAGED unit)
//   void stage_b(int column, int depth, STAGED block[4])
//   DEPTH_FIRST_B     whether neighbouring invocations fetch neighbouring depths of b, or neighbouring columns

const int UNITS_A = TILE_ROWS * TILE_DEPTH;
const int BLOCKS_B = TILE_DEPTH * TILE_COLUMNS;
const int LOADS_A = (UNITS_A + THREADS - 1) / THREADS;
const int LOADS_B = (BLOCKS_B + THREADS - 1) / THREADS;

Row own_rows[LOADS_A];
Column own_columns[LOADS_B];
STAGED next_a[LOADS_A];
STAGED next_b[LOADS_B][4];

struct Tile {
  int batch, slice, first_row, first_column, first_depth, end_depth;
};

// Which part of a tile an invocation's load i fetches.
struct Part {
  int line, depth;  // a row of a, or a texel of columns of b
  bool exists;
};

Part part_of_a(int i) {
  uint thread = gl_LocalInvocationID.x;
  int row = int(thread / TILE_DEPTH) + i * (THREADS / TILE_DEPTH);
  return Part(row, int(thread % TILE_DEPTH), UNITS_A % THREADS == 0 || row < TILE_ROWS);
}

Part part_of_b(int i) {
  const int FAST = DEPTH_FIRST_B ? TILE_DEPTH : TILE_COLUMNS;
  int fast = int(gl_LocalInvocationID.x % FAST);
  int slow = int(gl_LocalInvocationID.x / FAST) + i * (THREADS / FAST);
  bool exists = BLOCKS_B % THREADS == 0 || slow < BLOCKS_B / FAST;
  return DEPTH_FIRST_B ? Part(slow, fast, exists) : Part(fast, slow, exists);
}

// Depth past the end repeats the last unit, so that no load waits behind a branch.
void fetch_tiles(Tile tile, int first_depth) {
  [[unroll]] for (int i = 0; i < LOADS_A; ++i) {
    Part part = part_of_a(i);
    if (part.exists) {
      next_a[i] = load_a(own_rows[i], min(first_depth + part.depth, tile.end_depth - 1));
    }
  }
  [[unroll]] for (int i = 0; i < LOADS_B; ++i) {
    Part part = part_of_b(i);
    if (part.exists) {
      next_b[i] = load_b(own_columns[i], min(first_depth + part.depth, tile.end_depth - 1));
    }
  }
}

// Finds the workgroup's tile, and fetches its first part. Workgroups that run together differ in their rows, and so
// share their weights in the cache. Rows and columns past the end repeat the last one, and are never stored.
Tile start_tile() {
  Tile tile;
  tile.slice = workgroup_index();
  tile.first_row = take_digit(tile.slice, ceil_divide(ROWS, TILE_ROWS)) * TILE_ROWS;
  tile.first_column = take_digit(tile.slice, ceil_divide(COLUMNS, TILE_COLUMNS)) * TILE_COLUMNS;
  tile.batch = take_digit(tile.slice, BATCHES);
  tile.first_depth = tile.slice * SLICE_DEPTH;
  tile.end_depth = min(tile.first_depth + SLICE_DEPTH, DEPTH);
  [[unroll]] for (int i = 0; i < LOADS_A; ++i) {
    own_rows[i] = locate_row(tile.batch, min(tile.first_row + part_of_a(i).line, ROWS - 1));
  }
  [[unroll]] for (int i = 0; i < LOADS_B; ++i) {
    own_columns[i] = locate_column(tile.batch, min(tile.first_column + part_of_b(i).line, COLUMNS - 1));
  }
  if (tile.first_depth < tile.end_depth) {
    fetch_tiles(tile, tile.first_depth);
  }
  return tile;
}

// Moves what was fetched to shared memory, with zeros for the depth past the end.
void stage_tiles(Tile tile, int first_depth) {
  int units = tile.end_depth - first_depth;
  [[unroll]] for (int i = 0; i < LOADS_A; ++i) {
    Part part = part_of_a(i);
    if (part.exists) {
      stage_a(part.line, part.depth, next_a[i]);
    }
  }
  [[unroll]] for (int i = 0; i < LOADS_B; ++i) {
    Part part = part_of_b(i);
    if (part.exists) {
      stage_b(part.line, part.depth, next_b[i]);
    }
  }
  if (units < TILE_DEPTH) {
    const STAGED ZERO = STAGED(0);
    [[dont_unroll]] for (int i = 0; i < max(LOADS_A, LOADS_B); ++i) {
      Part a = part_of_a(i), b = part_of_b(i);
      if (i < LOADS_A && a.exists && a.depth >= units) {
        stage_a(a.line, a.depth, ZERO);
      }
      if (i < LOADS_B && b.exists && b.depth >= units) {
        stage_b(b.line, b.depth, STAGED[4](ZERO, ZERO, ZERO, ZERO));
      }
    }
  }
}

void store_result(Tile tile, int row, int column, vec4 result) {
  if (tile.slice < SPLITS && tile.first_row + row < ROWS && tile.first_column + column < COLUMNS) {
#if MAY_SPLIT
    if (SPLITS > 1) {
      store_partial(tile.slice * BATCHES + tile.batch, tile.first_row + row, tile.first_column + column, result);
      return;
    }
#endif
    store_out(tile.batch, tile.first_row + row, tile.first_column + column, result);
  }
}
