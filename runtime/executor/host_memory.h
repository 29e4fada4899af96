// The memory that allocate_host_memory() has handed to the app.
#pragma once

#include <memory>

#include "gpu/memory.h"

namespace executorch_vulkan {

// The buffer of `device` that holds all `size` bytes at `data`, or null.
std::shared_ptr<Buffer> find_host_memory(const Device& device, const void* data, size_t size);

}  // namespace executorch_vulkan
