// Where compiled pipelines are kept, and how that folder stays within its bound.
#pragma once

#include <string>

#include "core/options.h"

namespace executorch_vulkan {

constexpr char kCacheSuffix[] = ".pipelines";

// Empty if the cache is off, or the process has no cache folder.
std::string cache_folder(const Options& options);

// Removes the cache files that were used longest ago, until the rest are within the limit. Other files are left alone.
void trim_cache_folder(const std::string& folder, const Options& options);

}  // namespace executorch_vulkan
