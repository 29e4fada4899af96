// Whether a device's features and limits allow part of a program. Each function returns what is in the way, or "".
#pragma once

#include <string>
#include <vector>

#include "core/device_info.h"
#include "core/program.h"

namespace executorch_vulkan {

std::string alternative_obstacle(const Program& program, const format::Plan& plan,
                                 const format::Alternative& alternative, const DeviceInfo& device,
                                 const std::vector<bool>& failed_pipelines);

std::string memory_obstacle(const format::Plan& plan, const std::vector<bool>& uses_buffer,
                            const std::vector<bool>& uses_image, const DeviceInfo& device);

}  // namespace executorch_vulkan
