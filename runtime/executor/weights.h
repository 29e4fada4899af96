// Moves data from ExecuTorch's named data map to where it is used, one entry in host memory at a time.
#pragma once

#include <executorch/runtime/core/named_data_map.h>

#include "executor/arguments.h"
#include "gpu/uploader.h"

namespace executorch_vulkan {

using executorch::ET_RUNTIME_NAMESPACE::NamedDataMap;

// Without data, a buffer or derived image becomes zeros, and a scratch image only gets its layout.
[[nodiscard]] Error upload(const NamedDataMap* map, const format::Buffer& description, const Buffer& buffer,
                           Uploader& uploader);
[[nodiscard]] Error upload(const NamedDataMap* map, const format::Image& description, const Image& image,
                           Uploader& uploader);

// Gives a host state its initial value.
[[nodiscard]] Error restore(const NamedDataMap* map, const format::Argument& description, const Tensor& tensor);

inline uint64_t data_size(const format::Data* data) { return data == nullptr ? 0 : data->size(); }

}  // namespace executorch_vulkan
