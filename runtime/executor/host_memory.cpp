#include "executor/host_memory.h"

#include <executorch_vulkan/backend.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "gpu/fork.h"

namespace executorch_vulkan {
namespace {

struct HostBuffers {
  std::mutex mutex;
  std::map<uintptr_t, std::shared_ptr<Buffer>> buffers;  // by address
};

HostBuffers& host_buffers() {
  static auto* const instance = new HostBuffers;
  return *instance;
}

}  // namespace

void* allocate_host_memory(size_t bytes) {
  Options options;
  std::shared_ptr<Device> device;
  std::shared_ptr<Buffer> buffer;
  if (process_options(options) != Error::Ok || Device::acquire(options, device) != Error::Ok ||
      create_host_buffer(device, std::max<size_t>(bytes, 1), Placement::Readback, buffer) != Error::Ok) {
    return nullptr;
  }
  const std::lock_guard lock(host_buffers().mutex);
  host_buffers().buffers[reinterpret_cast<uintptr_t>(buffer->mapped())] = buffer;
  return buffer->mapped();
}

void free_host_memory(void* memory) {
  if (is_forked()) return;
  const std::lock_guard lock(host_buffers().mutex);
  host_buffers().buffers.erase(reinterpret_cast<uintptr_t>(memory));
}

std::shared_ptr<Buffer> find_host_memory(const Device& device, const void* data, size_t size) {
  const auto address = reinterpret_cast<uintptr_t>(data);
  const std::lock_guard lock(host_buffers().mutex);
  const auto after = host_buffers().buffers.upper_bound(address);
  if (after == host_buffers().buffers.begin()) return nullptr;
  const auto& [start, buffer] = *std::prev(after);
  return buffer->allocation->device.get() == &device && address - start + size <= buffer->size ? buffer : nullptr;
}

}  // namespace executorch_vulkan
