// What a shader that checks something shares with the runtime. hooks.glsl includes this where there is such a block.

layout(binding = CHECK_BINDING, std430) buffer Checks {
  int found_stray_access;
  int found_saturation;
  int extents[];  // where bounds are checked: three for each tensor, in texels at this call's sizes
};
