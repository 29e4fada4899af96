// Runs the dispatches that compute derived constants while loading.
#pragma once

#include "executor/loaded_plan.h"

namespace executorch_vulkan {

// All that `dispatches` bind must be in the plan's resources.
[[nodiscard]] Error run_preparation(const LoadedPlan& plan, const Dispatches& dispatches, Commands& commands);

}  // namespace executorch_vulkan
