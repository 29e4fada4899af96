// What follows from the fields of a program's tables.
#pragma once

#include <cstdint>

#include "program_generated.h"

namespace executorch_vulkan {

inline uint32_t texel_bytes(format::ImageFormat image_format) {
  switch (image_format) {
    case format::ImageFormat::Rgba32Float:
    case format::ImageFormat::Rgba32Uint:
      return 16;
    case format::ImageFormat::Rgba16Float:
    case format::ImageFormat::Rgba16Uint:
      return 8;
    case format::ImageFormat::R32Uint:
      return 4;
  }
  return 0;
}

inline uint64_t image_bytes(const format::Image& image) {
  return uint64_t{texel_bytes(image.format())} * image.width() * image.height() * image.depth();
}

inline bool writes(const format::Binding& binding) {
  return (binding.access() & format::Access::Write) != format::Access::NONE;
}

}  // namespace executorch_vulkan
