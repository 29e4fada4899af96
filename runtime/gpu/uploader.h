// Fills buffers and images through one small staging buffer, so that host memory and each submission stay bounded.
// A buffer that the host can reach is written in place.
#pragma once

#include "gpu/commands.h"
#include "gpu/memory.h"

namespace executorch_vulkan {

class Uploader {
 public:
  // `total_bytes` sizes the staging buffer: at least the data of the largest upload to come.
  Uploader(std::shared_ptr<Device> device, Commands& commands, uint64_t total_bytes);

  // `data` may be freed when each returns. What it does not cover becomes zero.
  [[nodiscard]] Error fill_buffer(const Buffer& buffer, const uint8_t* data, size_t size);

  // Also moves the image to the GENERAL layout, and clears a derived one. Without `data` it does no more.
  [[nodiscard]] Error fill_image(const Image& image, const format::Image& description, const uint8_t* data);

  // Runs what is still only recorded.
  [[nodiscard]] Error finish();

 private:
  // Starts recording if need be, with at least `bytes` free in the staging buffer.
  Error make_room(VkDeviceSize bytes);
  VkDeviceSize stage(const uint8_t* data, size_t size);

  std::shared_ptr<Device> device_;
  Commands& commands_;
  std::shared_ptr<Buffer> staging_;
  VkDeviceSize capacity_;
  VkDeviceSize used_ = 0;
  bool is_recording_ = false;
};

}  // namespace executorch_vulkan
