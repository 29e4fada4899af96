#version 450
#extension GL_GOOGLE_include_directive : require

// The last of Winograd's three dispatches. A patch is the products of one tile of the output, four channels deep.
//
//   Patch locate_patch(int number)
//   vec4 load_point(Patch where, int row, int column)
//   void store_out(Patch where, int row, int column, vec4 result)   skips a pixel past the edge

#include "common.glsl"
#include "hooks.glsl"
#include "winograd.glsl"

void main() {
  int number = workgroup_index() * PATCHES + OWN_PATCH;
  Patch where = locate_patch(min(number, ALL_PATCHES - 1));
  vec4 line[SIDE];
  EACH_OWN_LINE(column, SIDE, number < ALL_PATCHES) {
    EACH(i, SIDE) line[i] = load_point(where, i, column);
    vec4 pixels[TILE] = from_points(line);
    EACH(i, TILE) HALFWAY(i, column) = pixels[i];
  }
  TEAM_BARRIER;
  EACH_OWN_LINE(row, TILE, number < ALL_PATCHES) {
    EACH(j, SIDE) line[j] = HALFWAY(row, j);
    vec4 pixels[TILE] = from_points(line);
    EACH(j, TILE) store_out(where, row, j, pixels[j]);
  }
}
