// Splits the lists in options, tuning files and .npy headers.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace executorch_vulkan {

// Leaves out empty parts.
inline std::vector<std::string> split_text(const std::string& text, char separator) {
  std::vector<std::string> parts;
  for (size_t start = 0; start < text.size();) {
    const size_t end = std::min(text.find(separator, start), text.size());
    if (end > start) parts.push_back(text.substr(start, end - start));
    start = end + 1;
  }
  return parts;
}

}  // namespace executorch_vulkan
