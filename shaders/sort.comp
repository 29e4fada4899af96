#version 450
#extension GL_GOOGLE_include_directive : require

// Sorts the positions of each row by their keys, and keeps the first KEPT. Equal keys go by position,
// so the sort is stable and no two elements tie. One of three phases:
//
//   SORT_RUNS   a bitonic network in shared memory sorts runs of RUN positions, BLOCK positions a workgroup
//   MERGE       joins runs of WIDTH in pairs; each element finds its place in the other run by bisection
//   FINISH      stores the merged order
//
//   KEY load_key(int row, int position)
//   int load_order(int row, int rank)
//   void store_order(int row, int rank, int position)      unless IS_LAST
//   void store_out(int row, int texel, ivec4 positions)    if IS_LAST

#include "common.glsl"
#include "hooks.glsl"

layout(local_size_x = THREADS) in;

#if WIDE_KEYS
#define KEY ivec2
#define KEY_LESS(a, b) (a.x == b.x ? a.y < b.y : a.x < b.x)
#else
#define KEY int
#define KEY_LESS(a, b) (a < b)
#endif

bool precedes(KEY key, int position, KEY other_key, int other_position) {
  return key == other_key ? position < other_position : KEY_LESS(key, other_key);
}

#if defined(SORT_RUNS)

shared KEY keys[BLOCK];
shared int positions[BLOCK];

// The row and the position in it that a slot of shared memory stands for.
ivec2 place_of(int slot) {
  int row = workgroup_index() * (BLOCK / RUN) + slot / RUN;
  int run = take_digit(row, max(ceil_divide(LENGTH, RUN), 1));
  return ivec2(row, run * RUN + slot % RUN);
}

void main() {
  int thread = int(gl_LocalInvocationID.x);
  for (int slot = thread; slot < BLOCK; slot += THREADS) {
    ivec2 place = place_of(slot);
    KEY key = KEY(0x7fffffff);  // with its position past the end, padding sorts last
    if (place.x < ROWS && place.y < LENGTH) {
      key = load_key(place.x, place.y);
    }
    keys[slot] = key;
    positions[slot] = place.y;
  }
  barrier();

  for (int size = 2; size <= RUN; size *= 2) {
    for (int distance = size / 2; distance > 0; distance /= 2) {
      for (int pair = thread; pair < BLOCK / 2; pair += THREADS) {
        int low = 2 * pair - (pair & (distance - 1));
        // The first round mirrors the upper half, so that every comparison points the same way.
        int high = low ^ (2 * distance == size ? size - 1 : distance);
        KEY low_key = keys[low], high_key = keys[high];
        int low_position = positions[low], high_position = positions[high];
        if (precedes(high_key, high_position, low_key, low_position)) {
          keys[low] = high_key;
          keys[high] = low_key;
          positions[low] = high_position;
          positions[high] = low_position;
        }
      }
      barrier();
    }
  }

#if IS_LAST
  for (int slot = 4 * thread; slot < BLOCK; slot += 4 * THREADS) {
    ivec2 place = place_of(slot);
    if (place.x < ROWS && place.y < KEPT) {
      ivec4 order = ivec4(positions[slot], positions[slot + 1], positions[slot + 2], positions[slot + 3]);
      store_out(place.x, place.y / 4, order);
    }
  }
#else
  for (int slot = thread; slot < BLOCK; slot += THREADS) {
    ivec2 place = place_of(slot);
    if (place.x < ROWS && place.y < LENGTH) {
      store_order(place.x, place.y, positions[slot]);
    }
  }
#endif
}

#elif defined(MERGE)

void main() {
  int row = INVOCATION_INDEX;
  int slot = take_digit(row, max(LENGTH, 1));
  int rank = slot & (WIDTH - 1);
  // Only the first KEPT of a run can be among the first KEPT of the row, and only those are in place.
  if (row >= ROWS || rank >= KEPT) {
    return;
  }
  int position = load_order(row, slot), other_run = (slot - rank) ^ WIDTH;
  KEY key = load_key(row, position);
  int low = 0, high = min(LENGTH - other_run, min(WIDTH, KEPT));
  while (low < high) {
    int middle = (low + high) / 2, other = load_order(row, other_run + middle);
    if (precedes(load_key(row, other), other, key, position)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  store_order(row, (slot & ~(2 * WIDTH - 1)) + rank + low, position);
}

#else

void main() {
  int row = INVOCATION_INDEX;
  int texel = take_digit(row, max(ceil_divide(KEPT, 4), 1));
  if (row < ROWS) {
    ivec4 order;
    [[unroll]] for (int lane = 0; lane < 4; ++lane) {
      order[lane] = load_order(row, min(4 * texel + lane, KEPT - 1));
    }
    store_out(row, texel, order);
  }
}

#endif
