// Whether a device's features and limits allow part of a program. Each function returns what is in the way, or "".
#pragma once

#include <string>
#include <vector>

#include "core/planner.h"

namespace executorch_vulkan {

std::string dispatch_obstacle(const Program& program, const format::Plan& plan, const format::Dispatch& dispatch,
                              const DeviceInfo& device, const std::vector<bool>& failed_pipelines);

std::string alternative_obstacle(const Program& program, const format::Plan& plan,
                                 const format::Alternative& alternative, const DeviceInfo& device,
                                 const std::vector<bool>& failed_pipelines);

std::string memory_obstacle(const Selection& selection, const DeviceInfo& device);

}  // namespace executorch_vulkan
