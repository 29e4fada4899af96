// A tensor's values on the host, in C order.
#pragma once

#include <cstdint>
#include <vector>

namespace executorch_vulkan::runner {

struct Array {
  int8_t scalar_type = 0;
  std::vector<int32_t> sizes;
  std::vector<uint8_t> bytes;

  bool operator==(const Array& other) const {
    return scalar_type == other.scalar_type && sizes == other.sizes && bytes == other.bytes;
  }
};

// Element strides of a dense tensor whose dimensions lie in `dim_order`, outermost first.
std::vector<int32_t> dense_strides(const std::vector<int32_t>& sizes, const std::vector<uint8_t>& dim_order);

// Copy between `array`, which has its sizes and bytes, and the same tensor laid out in `dim_order`.
void gather(const uint8_t* ordered, const std::vector<uint8_t>& dim_order, Array& array);
void scatter(const Array& array, const std::vector<uint8_t>& dim_order, uint8_t* ordered);

// Relative L2 distance for floating point, where equal infinities and NaNs agree. Otherwise 0 or infinity.
double distance(const Array& actual, const Array& expected);

}  // namespace executorch_vulkan::runner
