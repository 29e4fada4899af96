// A program, the plan chosen for the device, and the Vulkan objects that its dispatches refer to.
#pragma once

#include <memory>

#include "executor/descriptors.h"

namespace executorch_vulkan {

struct LoadedPlan {
  std::shared_ptr<Device> device;  // first, so that it is destroyed last
  DeviceInfo info;
  double work_budget = 0;
  std::shared_ptr<Program> program;
  Selection selection;
  Pipelines pipelines;
  Resources resources;
  Descriptors descriptors;

  // Chooses the plan and creates its pipelines, choosing again without any that the driver refuses.
  [[nodiscard]] Error select_and_compile(const Options& options);
};

}  // namespace executorch_vulkan
