// The checksum that program.fbs defines. It detects accidental damage, not tampering.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "programs and weights are little-endian");

namespace executorch_vulkan {

inline uint64_t checksum(const void* data, size_t size) {
  const auto* bytes = static_cast<const uint8_t*>(data);
  const size_t words = size / 4;
  uint64_t sum = 0;
  for (size_t i = 0; i < words; ++i) {
    uint32_t word = 0;
    std::memcpy(&word, bytes + 4 * i, 4);
    sum += word * (2 * uint64_t{i} + 1);
  }
  uint32_t tail = 0;
  if (size % 4 != 0) std::memcpy(&tail, bytes + 4 * words, size % 4);
  return sum + tail * (2 * uint64_t{words} + 1);
}

}  // namespace executorch_vulkan
