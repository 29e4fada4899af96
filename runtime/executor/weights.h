// Moves a resource's data from ExecuTorch's named data map to the device, one entry in host memory at a time.
#pragma once

#include <executorch/runtime/core/named_data_map.h>

#include "gpu/uploader.h"

namespace executorch_vulkan {

using executorch::ET_RUNTIME_NAMESPACE::NamedDataMap;

// Without data, a buffer or derived image becomes zeros, and a scratch image only gets its layout.
[[nodiscard]] Error upload(const NamedDataMap* map, const format::Buffer& description, const Buffer& buffer,
                           Uploader& uploader);
[[nodiscard]] Error upload(const NamedDataMap* map, const format::Image& description, const Image& image,
                           Uploader& uploader);

inline uint64_t data_size(const format::Data* data) { return data == nullptr ? 0 : data->size(); }

}  // namespace executorch_vulkan
