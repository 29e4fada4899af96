// Reported driver faults, each with the capability that the runtime gives up to avoid it.
#pragma once

#include "core/device_info.h"

namespace executorch_vulkan {

// Narrows `device`, and lists the quirks that applied in device.quirks.
void apply_quirks(DeviceInfo& device);

}  // namespace executorch_vulkan
