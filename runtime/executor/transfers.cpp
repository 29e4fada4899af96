#include "executor/transfers.h"

#include <algorithm>
#include <cstring>

#include "executor/host_memory.h"

namespace executorch_vulkan {
namespace {

constexpr size_t kStatusBytes = 4;

// Copying the whole range would move a prompt's worth of logits for each token, and copying the exact size would
// record again for each new size. So round up to a power of two.
VkDeviceSize copy_size(VkDeviceSize bytes, const format::Range& range) {
  VkDeviceSize size = 64U << 10;
  while (size < bytes) size *= 2;
  return std::min<VkDeviceSize>(size, range.size());
}

Error report_fault(const format::Plan& plan, uint32_t status) {
  if (plan.faults() == nullptr || status > plan.faults()->size()) {
    return fail(Error::Internal, "the status word was overwritten with %u", status);
  }
  return fail(Error::InvalidArgument, "%s", plan.faults()->Get(status - 1)->c_str());
}

}  // namespace

Error Transfers::create(const std::shared_ptr<Device>& device, const format::Program& program, const format::Plan& plan,
                        const Resources& resources) {
  device_ = device;
  plan_ = &plan;
  resources_ = &resources;
  const auto add = [](std::vector<Port>& ports, const format::Argument* description, const format::Range* range,
                      uint32_t argument) {
    if (range != nullptr && range->size() != 0) ports.push_back({description, range, argument, 0, nullptr, 0, false});
  };
  // The status word comes first, so that a fault leaves the outputs alone.
  add(inputs_, nullptr, plan.status(), 0);
  add(outputs_, nullptr, plan.status(), 0);
  const uint32_t input_count = program.inputs()->size();
  for (uint32_t i = 0; i < input_count; ++i) add(inputs_, program.inputs()->Get(i), plan.inputs()->Get(i), i);
  for (uint32_t i = 0; i < program.outputs()->size(); ++i) {
    add(outputs_, program.outputs()->Get(i), plan.outputs()->Get(i), input_count + i);
  }
  RETURN_IF_ERROR(create_staging(inputs_, Placement::Upload, upload_));
  return create_staging(outputs_, Placement::Readback, readback_);
}

Error Transfers::create_staging(std::vector<Port>& ports, Placement placement, std::shared_ptr<Buffer>& staging) const {
  VkDeviceSize total = 0;
  for (Port& port : ports) {
    if (resources_->buffer(port.range->buffer()).mapped() != nullptr) continue;
    port.staging_offset = total;
    total += round_up(port.range->size(), kAlignment);
  }
  return total == 0 ? Error::Ok : create_host_buffer(device_, total, placement, staging);
}

void Transfers::route(Port& port, Arguments arguments, bool is_input, std::vector<Copy>& copies) const {
  size_t bytes = kStatusBytes;
  port.is_in_place = false;
  if (port.description != nullptr) {
    const Tensor& tensor = arguments[port.argument]->toTensor();
    bytes = tensor.nbytes();
    std::shared_ptr<Buffer> own = find_host_memory(*device_, tensor.const_data_ptr(), bytes);
    if (own != nullptr && bytes != 0 && has_same_order(*port.description, tensor)) {
      port.is_in_place = true;
      port.buffer = own.get();
      port.offset = static_cast<const uint8_t*>(tensor.const_data_ptr()) - own->mapped();
      copies.push_back({std::move(own), port.offset, port.range, bytes, is_input});
      return;
    }
  }
  port.buffer = &resources_->buffer(port.range->buffer());
  port.offset = port.range->offset();
  if (port.buffer->mapped() != nullptr) return;
  const std::shared_ptr<Buffer>& staging = is_input ? upload_ : readback_;
  port.buffer = staging.get();
  port.offset = port.staging_offset;
  copies.push_back({staging, port.offset, port.range, copy_size(bytes, *port.range), is_input});
}

Error Transfers::send(Arguments arguments, std::vector<Copy>& copies) {
  copies.clear();
  for (Port& port : inputs_) {
    route(port, arguments, true, copies);
    uint8_t* memory = port.buffer->mapped() + port.offset;
    const size_t bytes = port.description != nullptr ? arguments[port.argument]->toTensor().nbytes() : 0;
    size_t written = bytes;
    if (!port.is_in_place) {
      written = port.description != nullptr ? round_up(bytes, 4) : kStatusBytes;
      if (bytes != 0) copy_from_tensor(*port.description, arguments[port.argument]->toTensor(), memory);
      std::memset(memory + bytes, 0, written - bytes);
    }
    RETURN_IF_ERROR(port.buffer->flush(port.offset, written));
  }
  for (Port& port : outputs_) {
    route(port, arguments, false, copies);
    // Or the host's cache could later write the app's old bytes over the GPU's.
    if (port.is_in_place) RETURN_IF_ERROR(port.buffer->flush(port.offset, copies.back().size));
  }
  return Error::Ok;
}

Error Transfers::receive(Arguments arguments) const {
  for (const Port& port : outputs_) {
    const uint8_t* memory = port.buffer->mapped() + port.offset;
    if (port.description == nullptr) {
      RETURN_IF_ERROR(port.buffer->invalidate(port.offset, kStatusBytes));
      uint32_t status = 0;
      std::memcpy(&status, memory, kStatusBytes);
      if (status != 0) return report_fault(*plan_, status);
      continue;
    }
    const Tensor& tensor = arguments[port.argument]->toTensor();
    RETURN_IF_ERROR(port.buffer->invalidate(port.offset, tensor.nbytes()));
    if (!port.is_in_place && tensor.nbytes() != 0) copy_to_tensor(*port.description, memory, tensor);
  }
  return Error::Ok;
}

}  // namespace executorch_vulkan
