// Moves a call's inputs, outputs and status word between the host and the plan's scratch buffers.
//
// On unified memory the host uses those buffers itself. Otherwise the GPU copies to and from a staging buffer, or
// the argument's own memory if that came from allocate_host_memory().
#pragma once

#include <vector>

#include "executor/arguments.h"
#include "executor/resources.h"

namespace executorch_vulkan {

// A copy that the GPU makes. A recording is valid only for the copies that it was made with.
struct Copy {
  std::shared_ptr<Buffer> host;
  VkDeviceSize host_offset;
  const format::Range* range;
  VkDeviceSize size;
  bool is_input;

  bool operator==(const Copy& other) const {
    return host == other.host && host_offset == other.host_offset && range == other.range && size == other.size;
  }
};

class Transfers {
 public:
  [[nodiscard]] Error create(const std::shared_ptr<Device>& device, const format::Program& program,
                             const format::Plan& plan, const Resources& resources);

  // Writes the inputs, clears the status word, and lists the copies that the call needs. Outputs have their sizes.
  [[nodiscard]] Error send(Arguments arguments, std::vector<Copy>& copies);

  // After the call: fails if a shader reported a fault, and else reads the outputs.
  [[nodiscard]] Error receive(Arguments arguments) const;

 private:
  struct Port {
    const format::Argument* description;  // null for the status word
    const format::Range* range;
    uint32_t argument;
    VkDeviceSize staging_offset;
    // Where the host finds the bytes in this call.
    const Buffer* buffer;
    VkDeviceSize offset;
    bool is_in_place;
  };

  Error create_staging(std::vector<Port>& ports, Placement placement, std::shared_ptr<Buffer>& staging) const;
  void route(Port& port, Arguments arguments, bool is_input, std::vector<Copy>& copies) const;

  std::shared_ptr<Device> device_;
  const format::Plan* plan_ = nullptr;
  const Resources* resources_ = nullptr;
  std::vector<Port> inputs_;
  std::vector<Port> outputs_;
  std::shared_ptr<Buffer> upload_;
  std::shared_ptr<Buffer> readback_;
};

}  // namespace executorch_vulkan
