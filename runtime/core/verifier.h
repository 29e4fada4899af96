// Checks what FlatBuffers cannot: indices, ranges, enums, and limits that keep a load quick whatever the file says.
#pragma once

#include <cstdint>

#include "core/error.h"
#include "program_generated.h"

namespace executorch_vulkan {

constexpr uint32_t kMaxProgramBytes = 256U << 20;  // without weights
constexpr uint32_t kMaxTables = 1U << 22;
constexpr uint32_t kMaxRank = 16;
constexpr uint32_t kMaxDescriptors = 64;
constexpr uint32_t kMaxPushWords = 32;

[[nodiscard]] Error verify_program(const format::Program& program);

}  // namespace executorch_vulkan
