// Reads a device from the fields of executorch_vulkan.runtime.Device.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdio>

#include "reports/reports.h"

namespace executorch_vulkan {

template <typename Value>
void read_field(const nanobind::dict& fields, const char* name, Value& value) {
  if (!fields.contains(name) || nanobind::try_cast(fields[name], value)) return;
  throw nanobind::value_error(format_text("the device's %s has the wrong type or range", name).c_str());
}

template <typename Enum, size_t kCount>
void read_enum(const nanobind::dict& fields, const char* name, const char* const (&names)[kCount], Enum& value) {
  std::string text = names[static_cast<size_t>(value)];
  read_field(fields, name, text);
  const auto* found = std::find(names, names + kCount, text);
  if (found == names + kCount) throw nanobind::value_error(format_text("unknown %s '%s'", name, text.c_str()).c_str());
  value = static_cast<Enum>(found - names);
}

inline format::Feature parse_feature(const std::string& name) {
  for (const format::Feature feature : format::EnumValuesFeature()) {
    if (name == format::EnumNameFeature(feature)) return feature;
  }
  throw nanobind::value_error(format_text("unknown feature '%s'", name.c_str()).c_str());
}

// A field that is left out keeps the floor's value.
inline DeviceInfo parse_device(const nanobind::dict& fields) {
  DeviceInfo device;
  std::string version = "1.1.0";
  std::vector<std::string> features;
  nanobind::dict limits;
  read_field(fields, "api_version", version);
  read_field(fields, "features", features);
  read_field(fields, "limits", limits);
  read_enum(fields, "type", kTypeNames, device.type);
  read_enum(fields, "driver", kDriverNames, device.driver);
#define READ(source, target, member) read_field(source, #member, (target).member)
  READ(fields, device, name);
  READ(fields, device, vendor_id);
  READ(fields, device, device_id);
  READ(fields, device, driver_version);
  READ(fields, device, matrix_shapes);
  READ(fields, device, integer_matrix_shapes);
  READ(fields, device, cores);
  READ(fields, device, subgroup_size);
  READ(fields, device, min_subgroup_size);
  READ(fields, device, max_subgroup_size);
  READ(fields, device, unified_memory);
  READ(fields, device, memory_bytes);
  READ(limits, device.limits, invocations);
  READ(limits, device.limits, workgroup_size);
  READ(limits, device.limits, workgroup_count);
  READ(limits, device.limits, shared_bytes);
  READ(limits, device.limits, storage_buffers);
  READ(limits, device.limits, storage_images);
  READ(limits, device.limits, sampled_images);
  READ(limits, device.limits, binding_bytes);
  READ(limits, device.limits, image_2d);
  READ(limits, device.limits, image_3d);
  READ(limits, device.limits, allocation_bytes);
#undef READ
  uint32_t parts[3] = {};
  if (std::sscanf(version.c_str(), "%1u.%2u.%4u", &parts[0], &parts[1], &parts[2]) < 2) {
    throw nanobind::value_error(format_text("'%s' is not a Vulkan version", version.c_str()).c_str());
  }
  device.api = api_version(parts[0], parts[1], parts[2]);
  for (const std::string& name : features) device.features |= parse_feature(name);
  return device;
}

}  // namespace executorch_vulkan
