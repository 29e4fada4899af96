#version 450
#extension GL_GOOGLE_include_directive : require

// The first of Winograd's three dispatches. A patch is the input under one tile of the output, four channels deep.
//
//   Patch locate_patch(int number)
//   vec4 load_input(Patch where, int row, int column)
//   void store_point(Patch where, int row, int column, vec4 result)

#include "common.glsl"
#include "hooks.glsl"
#include "winograd.glsl"

void main() {
  int number = workgroup_index() * PATCHES + OWN_PATCH;
  Patch where = locate_patch(min(number, ALL_PATCHES - 1));
  vec4 line[SIDE];
  EACH_OWN_LINE(column, SIDE, number < ALL_PATCHES) {
    EACH(i, SIDE) line[i] = load_input(where, i, column);
    line = to_points(line);
    EACH(i, SIDE) HALFWAY(i, column) = line[i];
  }
  TEAM_BARRIER;
  EACH_OWN_LINE(row, SIDE, number < ALL_PATCHES) {
    EACH(j, SIDE) line[j] = HALFWAY(row, j);
    line = to_points(line);
    EACH(j, SIDE) store_point(where, row, j, line[j]);
  }
}
