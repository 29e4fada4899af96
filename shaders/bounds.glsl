// The test mode in which accessors check every index. hooks.glsl includes this.

// The code of this invocation's latest access outside a tensor. Reporting it once at the end spares each access a branch.
int stray_access = 0;

// Each returns its first argument, or the tensor's first texel in place of one that lies outside.
int checked(int position, int first, int extent, int code) {
  bool is_inside = uint(position - first) < uint(extent);
  stray_access = mix(code, stray_access, is_inside);
  return mix(first, position, is_inside);
}

ivec2 checked(ivec2 place, ivec2 extent, int code) {
  bool is_inside = all(lessThan(uvec2(place), uvec2(extent)));
  stray_access = mix(code, stray_access, is_inside);
  return mix(ivec2(0), place, bvec2(is_inside));
}

ivec3 checked(ivec3 place, ivec3 extent, int code) {
  bool is_inside = all(lessThan(uvec3(place), uvec3(extent)));
  stray_access = mix(code, stray_access, is_inside);
  return mix(ivec3(0), place, bvec3(is_inside));
}

void report_stray_access() {
  if (stray_access != 0) {
    found_stray_access = stray_access;
  }
}
