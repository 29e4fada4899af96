#include "runner/array.h"

#include <executorch/runtime/core/exec_aten/exec_aten.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/scalar_types.h"

namespace executorch_vulkan::runner {
namespace {

// Calls copy(byte offset in C order, byte offset in dim order, bytes) until the array is covered.
template <typename Copy>
void for_each_run(const Array& array, const std::vector<uint8_t>& dim_order, Copy copy) {
  if (array.bytes.empty()) return;
  if (std::is_sorted(dim_order.begin(), dim_order.end())) return copy(0, 0, array.bytes.size());
  const size_t element = find_scalar_type(array.scalar_type)->bytes;
  const std::vector<int32_t> strides = dense_strides(array.sizes, dim_order);
  for (size_t index = 0; index < array.bytes.size() / element; ++index) {
    size_t offset = 0;
    size_t rest = index;
    for (size_t d = array.sizes.size(); d-- > 0; rest /= array.sizes[d]) offset += rest % array.sizes[d] * strides[d];
    copy(index * element, offset * element, element);
  }
}

template <typename Float>
double float_distance(const Array& actual, const Array& expected) {
  const auto* found = reinterpret_cast<const Float*>(actual.bytes.data());
  const auto* wanted = reinterpret_cast<const Float*>(expected.bytes.data());
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < actual.bytes.size() / sizeof(Float); ++i) {
    const auto a = static_cast<double>(found[i]);
    const auto b = static_cast<double>(wanted[i]);
    if (std::isfinite(a) && std::isfinite(b)) {
      error += (a - b) * (a - b);
      norm += b * b;
    } else if (a != b && !(std::isnan(a) && std::isnan(b))) {
      return INFINITY;
    }
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

}  // namespace

std::vector<int32_t> dense_strides(const std::vector<int32_t>& sizes, const std::vector<uint8_t>& dim_order) {
  std::vector<int32_t> strides(sizes.size());
  int64_t stride = 1;
  for (size_t position = dim_order.size(); position-- > 0;) {
    strides[dim_order[position]] = static_cast<int32_t>(stride);
    stride *= std::max(sizes[dim_order[position]], 1);
  }
  return strides;
}

void gather(const uint8_t* ordered, const std::vector<uint8_t>& dim_order, Array& array) {
  for_each_run(array, dim_order,
               [&](size_t to, size_t from, size_t bytes) { std::memcpy(&array.bytes[to], ordered + from, bytes); });
}

void scatter(const Array& array, const std::vector<uint8_t>& dim_order, uint8_t* ordered) {
  for_each_run(array, dim_order,
               [&](size_t from, size_t to, size_t bytes) { std::memcpy(ordered + to, &array.bytes[from], bytes); });
}

double distance(const Array& actual, const Array& expected) {
  using executorch::aten::ScalarType;
  if (actual.scalar_type != expected.scalar_type || actual.sizes != expected.sizes) return INFINITY;
  switch (static_cast<ScalarType>(actual.scalar_type)) {
    case ScalarType::Half:
      return float_distance<executorch::aten::Half>(actual, expected);
    case ScalarType::BFloat16:
      return float_distance<executorch::aten::BFloat16>(actual, expected);
    case ScalarType::Float:
      return float_distance<float>(actual, expected);
    case ScalarType::Double:
      return float_distance<double>(actual, expected);
    default:
      return actual.bytes == expected.bytes ? 0 : INFINITY;
  }
}

}  // namespace executorch_vulkan::runner
