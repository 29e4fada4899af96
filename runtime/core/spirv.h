// The few facts that the runtime reads from a shader's SPIR-V.
#pragma once

#include <cstdint>

#include "program_generated.h"

namespace executorch_vulkan {

struct SpirvFacts {
  bool well_formed = false;  // it has a header and whole instructions; the driver trusts the rest
  bool reads_workgroup_count = false;
};

inline SpirvFacts scan_spirv(const format::Shader& shader) {
  constexpr uint32_t kMagic = 0x07230203;
  constexpr uint32_t kHeaderWords = 5;
  constexpr uint32_t kOpDecorate = 71;
  constexpr uint32_t kBuiltIn = 11;
  constexpr uint32_t kNumWorkgroups = 24;
  const auto& words = *shader.spirv();
  SpirvFacts facts;
  if (words.size() <= kHeaderWords || words[0] != kMagic || words[1] >> 16 != 1) return facts;
  for (uint32_t at = kHeaderWords; at < words.size();) {
    const uint32_t length = words[at] >> 16;
    if (length == 0 || length > words.size() - at) return facts;
    if (words[at] == (4U << 16 | kOpDecorate) && words[at + 2] == kBuiltIn && words[at + 3] == kNumWorkgroups) {
      facts.reads_workgroup_count = true;
    }
    at += length;
  }
  facts.well_formed = true;
  return facts;
}

inline uint32_t spirv_minor_version(const format::Shader& shader) { return shader.spirv()->Get(1) >> 8 & 0xff; }

}  // namespace executorch_vulkan
