#include "core/device_info.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <cstring>

#include "core/checksum.h"
#include "core/quirks.h"

namespace executorch_vulkan {
namespace {

using format::DeviceClass;

constexpr std::pair<const char*, DeviceClass> kClassNames[] = {
    {"desktop", DeviceClass::Desktop},
    {"mobile_texture", DeviceClass::MobileTexture},
    {"mobile_buffer", DeviceClass::MobileBuffer},
    {"software", DeviceClass::Software},
};

DeviceClass classify(const DeviceInfo& device) {
  if (device.type == DeviceType::Software) return DeviceClass::Software;
  switch (device.vendor_id) {
    case vendor::kAmd:
    case vendor::kApple:
    case vendor::kIntel:
    case vendor::kNvidia:
    case vendor::kSamsung:
      return DeviceClass::Desktop;
    case vendor::kQualcomm:
      return DeviceClass::MobileTexture;
    default:
      return DeviceClass::MobileBuffer;
  }
}

void mask_to_floor(DeviceInfo& device) {
  device.api = std::min(device.api, api_version(1, 1, 0xfff));
  device.limits = Limits();
  device.features = format::Feature::NONE;
  device.matrix_shapes.clear();
  device.min_subgroup_size = device.max_subgroup_size = 0;
}

std::string lower_case(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

bool matches(const DeviceInfo& device, size_t index, const std::string& wanted) {
  if (wanted.empty()) return true;
  // A longer number, such as 4090, is part of a name.
  if (wanted.size() <= 2 && wanted.find_first_not_of("0123456789") == std::string::npos) {
    return std::strtoul(wanted.c_str(), nullptr, 10) == index;
  }
  return lower_case(device.name).find(lower_case(wanted)) != std::string::npos;
}

}  // namespace

DeviceInfo adapt_device(DeviceInfo reported, const Options& options) {
  DeviceInfo device = std::move(reported);
  device.device_class = parse_device_class(options.device_class).value_or(classify(device));
  apply_quirks(device);
  if (options.floor) mask_to_floor(device);
  if (options.staging) device.unified_memory = false;
  if (options.memory_limit_mb != 0) {
    device.memory_bytes = std::min(device.memory_bytes, uint64_t{options.memory_limit_mb} << 20);
  }
  return device;
}

Error select_device(const std::vector<DeviceInfo>& devices, const std::string& wanted, size_t& index) {
  index = devices.size();
  std::string names;
  for (size_t i = 0; i < devices.size(); ++i) {
    names += format_text("%s%zu: %s", i == 0 ? "" : ", ", i, devices[i].name.c_str());
    if (!matches(devices[i], i, wanted)) continue;
    if (index == devices.size() || devices[i].type < devices[index].type) index = i;
  }
  if (index < devices.size()) return Error::Ok;
  if (devices.empty()) return fail(Error::NotFound, "no Vulkan 1.1 device was found: install your GPU's Vulkan driver");
  return fail(Error::NotFound, "no Vulkan device matches '%s'; the devices are %s", wanted.c_str(), names.c_str());
}

uint64_t device_fingerprint(const DeviceInfo& device) {
  // Some drivers keep their cache UUID across updates, so it is not enough.
  uint32_t words[9] = {device.vendor_id, device.device_id, device.driver_version, device.api, sizeof(void*)};
  std::memcpy(words + 5, device.cache_uuid.data(), device.cache_uuid.size());
  uint64_t fingerprint = checksum(device.name.data(), device.name.size());
  for (const uint32_t word : words) fingerprint = (fingerprint ^ word) * 0x100000001b3;
  return fingerprint;
}

std::optional<DeviceClass> parse_device_class(const std::string& name) {
  for (const auto& [known, device_class] : kClassNames) {
    if (name == known) return device_class;
  }
  return std::nullopt;
}

const char* device_class_name(DeviceClass device_class) {
  for (const auto& [name, known] : kClassNames) {
    if (device_class == known) return name;
  }
  return "unknown";
}

}  // namespace executorch_vulkan
