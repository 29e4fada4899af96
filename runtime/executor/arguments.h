// A call's arguments as ExecuTorch passes them: checked against the program, resized, and copied in any dim order.
#pragma once

#include <executorch/runtime/core/evalue.h>
#include <executorch/runtime/core/span.h>

#include <vector>

#include "core/sizes.h"

namespace executorch_vulkan {

using Arguments = executorch::runtime::Span<executorch::runtime::EValue*>;
using executorch::aten::Tensor;

// Checks the count and each input's kind, dtype and rank, and describes the inputs for the size program.
[[nodiscard]] Error read_inputs(const format::Program& program, Arguments arguments, std::vector<SizeInput>& inputs);

// Gives tensor outputs their sizes and integer outputs their values.
[[nodiscard]] Error prepare_outputs(const format::Program& program, const std::vector<int64_t>& slots,
                                    Arguments arguments);

// Whether the tensor's elements lie in the order that `argument` expects. Dimensions of size 1 can be anywhere.
bool has_same_order(const format::Argument& argument, const Tensor& tensor);

// Copy between a tensor and dense bytes in the argument's dim order.
void copy_from_tensor(const format::Argument& argument, const Tensor& tensor, uint8_t* dense);
void copy_to_tensor(const format::Argument& argument, const uint8_t* dense, const Tensor& tensor);

}  // namespace executorch_vulkan
