// A driver's threads and queues do not follow fork(), so in a child its calls would hang, or harm the parent's device.
#pragma once

#include "core/error.h"

namespace executorch_vulkan {

void note_vulkan_is_open();

// Whether an ancestor of this process had opened Vulkan. Ask before taking a lock, which a lost thread may hold.
bool is_forked();
[[nodiscard]] Error refuse_if_forked();

}  // namespace executorch_vulkan
