// NumPy's .npy files. bfloat16, which NumPy lacks, is its two-byte void type.
#pragma once

#include <string>

#include "core/error.h"
#include "runner/array.h"

namespace executorch_vulkan::runner {

// Takes C or Fortran order and either byte order.
[[nodiscard]] Error read_npy(const std::string& path, Array& array);
[[nodiscard]] Error write_npy(const std::string& path, const Array& array);

}  // namespace executorch_vulkan::runner
