// One program's compiled pipelines on disk. Nothing here can fail a load: a bad file only costs time.
#pragma once

#include <string>

#include "core/options.h"
#include "gpu/device.h"

namespace executorch_vulkan {

class PipelineCache {
 public:
  // If there is no cache folder, handle() is null. `options` must outlive this.
  PipelineCache(Device& device, const Options& options, uint64_t program_checksum);

  VkPipelineCache handle() const { return cache_.get(); }

  // Writes the file if the driver has added to the cache.
  void save() const;

 private:
  bool create(const std::string& data);
  size_t size() const;

  Device& device_;
  const Options& options_;
  std::string folder_;
  std::string path_;
  uint64_t fingerprint_;
  size_t loaded_size_ = 0;
  Owned<VkPipelineCache> cache_;
};

}  // namespace executorch_vulkan
