#include "gpu/pipeline_cache.h"

#include <utime.h>

#include <cerrno>
#include <cinttypes>
#include <cstring>

#include "core/cache_folder.h"
#include "core/sealed_file.h"
#include "core/statistics.h"

namespace executorch_vulkan {
namespace {

constexpr char kCacheKind[] = "pipelines";

}  // namespace

PipelineCache::PipelineCache(Device& device, const Options& options, uint64_t program_checksum)
    : device_(device),
      options_(options),
      folder_(cache_folder(options)),
      fingerprint_(device_fingerprint(device.physical().info)) {
  if (folder_.empty()) return;
  // The name leaves out the driver's version, so that an update replaces the file rather than adding one.
  const DeviceInfo& info = device.physical().info;
  path_ = folder_ +
          format_text("/%016" PRIx64 "-%04x-%04x%s", program_checksum, info.vendor_id, info.device_id, kCacheSuffix);
  std::string data;
  const FileState state = read_sealed_file(path_, kCacheKind, fingerprint_, data);
  if (state == FileState::Damaged) warn("ignoring the pipeline cache %s: it is damaged", path_.c_str());
  if (state == FileState::Valid && create(data)) {
    loaded_size_ = size();  // Not the file's: SwiftShader adds a header on each round trip.
    ++statistics.pipeline_cache_hits;
    utime(path_.c_str(), nullptr);  // marks it as used
  } else if (!create("")) {
    warn("the driver could not create a pipeline cache");
  }
}

bool PipelineCache::create(const std::string& data) {
  auto info = make<VkPipelineCacheCreateInfo>(VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO);
  info.initialDataSize = data.size();
  info.pInitialData = data.empty() ? nullptr : data.data();
  VkPipelineCache handle = VK_NULL_HANDLE;
  if (device_.vk.CreatePipelineCache(device_.handle(), &info, nullptr, &handle) != VK_SUCCESS) return false;
  cache_ = Owned<VkPipelineCache>(device_.handle(), handle, device_.vk.DestroyPipelineCache);
  return true;
}

size_t PipelineCache::size() const {
  size_t bytes = 0;
  const bool known =
      cache_ && device_.vk.GetPipelineCacheData(device_.handle(), handle(), &bytes, nullptr) == VK_SUCCESS;
  return known ? bytes : 0;
}

void PipelineCache::save() const {
  size_t bytes = size();
  if (bytes <= loaded_size_) return;
  std::string data(bytes, '\0');
  if (device_.vk.GetPipelineCacheData(device_.handle(), handle(), &bytes, data.data()) != VK_SUCCESS) return;
  data.resize(bytes);
  if (write_sealed_file(path_, kCacheKind, fingerprint_, data)) {
    trim_cache_folder(folder_, options_);
  } else if (!options_.cache_dir.empty()) {  // A home that cannot be written is usual in a container.
    warn("cannot write the pipeline cache %s: %s", path_.c_str(), std::strerror(errno));
  }
}

}  // namespace executorch_vulkan
