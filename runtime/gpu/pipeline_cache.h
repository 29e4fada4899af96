// One program's compiled pipelines on disk. Nothing here can fail a load: a bad file only costs time.
#pragma once

#include <string>

#include "gpu/device.h"

namespace executorch_vulkan {

class PipelineCache {
 public:
  // With an empty `folder` there is no cache, and handle() is null.
  PipelineCache(Device& device, const std::string& folder, uint64_t program_checksum);

  VkPipelineCache handle() const { return cache_.get(); }

  // Writes the file if the driver has added to the cache.
  void save() const;

 private:
  bool create(const std::string& data);
  size_t size() const;

  Device& device_;
  std::string path_;
  uint64_t fingerprint_;
  size_t loaded_size_ = 0;
  Owned<VkPipelineCache> cache_;
};

}  // namespace executorch_vulkan
