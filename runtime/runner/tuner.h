// Offline tuning: runs the request's calls under each plan and alternative, and keeps the fastest that agree.
#pragma once

#include "reports/json.h"
#include "runner/command_line.h"

namespace executorch_vulkan::runner {

// Writes request.tuning_output, and describes every trial in `report`.
[[nodiscard]] Error tune(const Request& request, Json& report);

}  // namespace executorch_vulkan::runner
