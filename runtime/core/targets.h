// The GPU families that the compiler chooses kernels for, as backends/vulkan/targets.py names them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "program_generated.h"

namespace executorch_vulkan {

enum class Target : uint8_t { Adreno6xx, Adreno7xx, Mali, Apple, Integrated, Discrete, Software, Floor };

const char* target_name(Target target);
std::string target_names();
std::optional<Target> parse_target(const std::string& name);

// What a program without a list of targets goes by.
format::DeviceClass class_of(Target target);
const char* device_class_name(format::DeviceClass device_class);
std::optional<format::DeviceClass> parse_device_class(const std::string& name);

// `own` if it is of that class.
Target target_of_class(format::DeviceClass device_class, Target own);

// The index in Program.targets of the one nearest to `wanted`, among those in the mask `offered` if that is not 0.
// Nothing if the program has no such list.
std::optional<uint32_t> nearest_target(const format::Program& program, uint32_t offered, Target wanted);

}  // namespace executorch_vulkan
