// The loader of the kernels that stage tiles in shared memory. A workgroup owns TILE_ROWS rows by
// TILE_COLUMNS texels of the result, and one of SPLITS slices of the depth, TILE_DEPTH texels at a time.
// The next tiles wait in registers while the current ones are multiplied, which hides their latency.
//
//   STAGED load_a(int batch, int row, int depth)
//   STAGED[4] load_b(int batch, int depth, int column)     [k] holds the four columns at depth k
//   void store_out(int batch, int row, int column, vec4 result)   batch counts on through the slices

shared STAGED tile_a[TILE_ROWS * STRIDE_A];
shared STAGED tile_b[4 * TILE_DEPTH * STRIDE_B];

const int TEXELS_A = TILE_ROWS * TILE_DEPTH;
const int BLOCKS_B = TILE_DEPTH * TILE_COLUMNS;
const int LOADS_A = (TEXELS_A + THREADS - 1) / THREADS;
const int LOADS_B = (BLOCKS_B + THREADS - 1) / THREADS;

STAGED next_a[LOADS_A];
STAGED next_b[LOADS_B * 4];

struct Tile {
  int batch, slice, first_row, first_column, first_depth, end_depth;
};

// Workgroups that run together differ in their rows, and so share their weights in the cache.
Tile own_tile() {
  Tile tile;
  tile.slice = workgroup_index();
  tile.first_row = take_digit(tile.slice, ceil_divide(ROWS, TILE_ROWS)) * TILE_ROWS;
  tile.first_column = take_digit(tile.slice, ceil_divide(COLUMNS, TILE_COLUMNS)) * TILE_COLUMNS;
  tile.batch = take_digit(tile.slice, BATCHES);
  tile.first_depth = tile.slice * SLICE_DEPTH;
  tile.end_depth = min(tile.first_depth + SLICE_DEPTH, DEPTH);
  return tile;
}

// Rows and columns past the end repeat the last one, and are never stored. Depth past the end is zero.
void fetch_tiles(Tile tile, int first_depth, int thread) {
  [[unroll]] for (int i = 0; i < LOADS_A; ++i) {
    uint texel = uint(thread + i * THREADS);
    int depth = first_depth + int(texel % TILE_DEPTH);
    next_a[i] = STAGED(0);
    if ((TEXELS_A % THREADS == 0 || texel < TEXELS_A) && depth < tile.end_depth) {
      next_a[i] = load_a(tile.batch, min(tile.first_row + int(texel / TILE_DEPTH), ROWS - 1), depth);
    }
  }
  [[unroll]] for (int i = 0; i < LOADS_B; ++i) {
    uint block = uint(thread + i * THREADS);
    int depth = first_depth + int(block / TILE_COLUMNS);
    STAGED rows[4] = STAGED[4](STAGED(0), STAGED(0), STAGED(0), STAGED(0));
    if ((BLOCKS_B % THREADS == 0 || block < BLOCKS_B) && depth < tile.end_depth) {
      rows = load_b(tile.batch, depth, min(tile.first_column + int(block % TILE_COLUMNS), COLUMNS - 1));
    }
    [[unroll]] for (int k = 0; k < 4; ++k) {
      next_b[4 * i + k] = rows[k];
    }
  }
}

void stage_tiles(int thread) {
  [[unroll]] for (int i = 0; i < LOADS_A; ++i) {
    uint texel = uint(thread + i * THREADS);
    if (TEXELS_A % THREADS == 0 || texel < TEXELS_A) {
      tile_a[texel / TILE_DEPTH * STRIDE_A + texel % TILE_DEPTH] = next_a[i];
    }
  }
  [[unroll]] for (int i = 0; i < LOADS_B; ++i) {
    uint block = uint(thread + i * THREADS);
    if (BLOCKS_B % THREADS == 0 || block < BLOCKS_B) {
      [[unroll]] for (int k = 0; k < 4; ++k) {
        tile_b[(block / TILE_COLUMNS * 4 + k) * STRIDE_B + block % TILE_COLUMNS] = next_b[4 * i + k];
      }
    }
  }
}

void store_result(Tile tile, int row, int column, vec4 result) {
  if (tile.slice < SPLITS && tile.first_row + row < ROWS && tile.first_column + column < COLUMNS) {
    store_out(tile.slice * BATCHES + tile.batch, tile.first_row + row, tile.first_column + column, result);
  }
}
