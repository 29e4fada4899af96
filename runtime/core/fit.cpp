#include "core/fit.h"

#include <algorithm>
#include <cinttypes>

#include "core/spirv.h"
#include "core/tables.h"

namespace executorch_vulkan {
namespace {

using format::Descriptor;

struct Demand {
  uint64_t needed;
  uint64_t limit;
  const char* what;
};

std::string first_excess(std::initializer_list<Demand> demands) {
  for (const Demand& demand : demands) {
    if (demand.needed <= demand.limit) continue;
    return format_text("needs %" PRIu64 " %s, but the limit is %" PRIu64, demand.needed, demand.what, demand.limit);
  }
  return "";
}

uint32_t newest_spirv_minor(const DeviceInfo& device) {
  if (device.api >= api_version(1, 3)) return 6;
  return device.api >= api_version(1, 2) ? 5 : 3;
}

std::string pipeline_obstacle(const format::Program& program, const format::Pipeline& pipeline,
                              const DeviceInfo& device) {
  const auto& workgroup = *pipeline.workgroup();
  const uint64_t invocations = uint64_t{workgroup[0]} * workgroup[1] * workgroup[2];
  const uint32_t subgroup = pipeline.subgroup_size();
  if (subgroup != 0 && (subgroup < device.min_subgroup_size || subgroup > device.max_subgroup_size ||
                        workgroup[0] % subgroup != 0 || invocations / subgroup > device.max_subgroups)) {
    return format_text("needs full subgroups of %u", subgroup);
  }
  uint32_t counts[3] = {};
  for (uint32_t i = 0; i < pipeline.descriptors()->size(); ++i) ++counts[pipeline.descriptors()->GetEnum<uint8_t>(i)];
  const auto count = [&](Descriptor descriptor) { return counts[static_cast<uint8_t>(descriptor)]; };
  const Limits& limits = device.limits;
  return first_excess({
      {invocations, limits.invocations, "invocations in a workgroup"},
      {workgroup[0], limits.workgroup_size[0], "invocations along x"},
      {workgroup[1], limits.workgroup_size[1], "invocations along y"},
      {workgroup[2], limits.workgroup_size[2], "invocations along z"},
      {pipeline.shared_bytes(), limits.shared_bytes, "bytes of shared memory"},
      {count(Descriptor::StorageBuffer), limits.storage_buffers, "storage buffers"},
      {count(Descriptor::SampledImage), limits.sampled_images, "sampled images"},
      {count(Descriptor::StorageImage), limits.storage_images, "storage images"},
      {spirv_minor_version(*program.shaders()->Get(pipeline.shader())), newest_spirv_minor(device),
       "as SPIR-V's minor version"},
  });
}

std::string image_obstacle(const format::Image& image, const DeviceInfo& device) {
  if (image.data() != nullptr && !device.uploads_images) return "needs a constant image, which this driver cannot fill";
  const bool is_3d = image.dimensions() == 3;
  return first_excess({
      {std::max({image.width(), image.height(), image.depth()}),
       is_3d ? device.limits.image_3d : device.limits.image_2d,
       is_3d ? "texels along a 3-D image" : "texels along a 2-D image"},
      {image_bytes(image), device.limits.allocation_bytes, "bytes in an image"},
  });
}

std::string feature_obstacle(const format::Alternative& alternative, const DeviceInfo& device) {
  const auto missing = static_cast<uint32_t>(alternative.features() & ~device.features);
  if (missing != 0) {
    const char* name = format::EnumNameFeature(static_cast<format::Feature>(missing & (~missing + 1)));
    return format_text("needs the feature %s", *name != 0 ? name : "of a newer runtime");
  }
  const auto* shape = alternative.matrix_shape();
  if (shape == nullptr || shape->size() == 0) return "";
  const std::array<uint32_t, 3> wanted = {shape->Get(0), shape->Get(1), shape->Get(2)};
  const bool is_integer = (alternative.features() & format::Feature::IntegerMatrix) != format::Feature::NONE;
  const auto& shapes = is_integer ? device.integer_matrix_shapes : device.matrix_shapes;
  if (std::find(shapes.begin(), shapes.end(), wanted) != shapes.end()) return "";
  return format_text("needs %ux%ux%u cooperative matrices", wanted[0], wanted[1], wanted[2]);
}

}  // namespace

std::string dispatch_obstacle(const Program& program, const format::Plan& plan, const format::Dispatch& dispatch,
                              const DeviceInfo& device, const std::vector<bool>& failed_pipelines) {
  if (!failed_pipelines.empty() && failed_pipelines[dispatch.pipeline()]) {
    return "needs a pipeline that the driver failed to create";
  }
  const format::Pipeline& pipeline = *program.root().pipelines()->Get(dispatch.pipeline());
  std::string obstacle = pipeline_obstacle(program.root(), pipeline, device);
  for (uint32_t i = 0; obstacle.empty() && i < dispatch.bindings()->size(); ++i) {
    const format::Binding& binding = *dispatch.bindings()->Get(i);
    obstacle = pipeline.descriptors()->GetEnum<Descriptor>(i) == Descriptor::StorageBuffer
                   ? first_excess({{binding.size(), device.limits.binding_bytes, "bytes in a binding"}})
                   : image_obstacle(*plan.images()->Get(binding.resource()), device);
  }
  for (uint32_t axis = 0; obstacle.empty() && axis < 3; ++axis) {
    const int64_t fewest = std::max<int64_t>(program.sizes().bounds(dispatch.grid()->Get(axis)).low, 0);
    obstacle = first_excess(
        {{static_cast<uint64_t>(fewest), device.limits.workgroup_count[axis], "workgroups along an axis"}});
  }
  return obstacle;
}

std::string alternative_obstacle(const Program& program, const format::Plan& plan,
                                 const format::Alternative& alternative, const DeviceInfo& device,
                                 const std::vector<bool>& failed_pipelines) {
  std::string obstacle = feature_obstacle(alternative, device);
  Dispatches dispatches = preparation_of(alternative);
  dispatches.insert(dispatches.end(), alternative.dispatches()->begin(), alternative.dispatches()->end());
  for (const format::Dispatch* dispatch : dispatches) {
    if (!obstacle.empty()) break;
    obstacle = dispatch_obstacle(program, plan, *dispatch, device, failed_pipelines);
  }
  return obstacle;
}

std::string memory_obstacle(const Selection& selection, const DeviceInfo& device) {
  const format::Plan& plan = *selection.plan;
  uint64_t total = 0;
  uint64_t largest = 0;
  for (uint32_t i = 0; i < selection.uses_buffer.size(); ++i) {
    const uint64_t bytes = selection.uses_buffer[i] ? plan.buffers()->Get(i)->size() : 0;
    total += bytes;
    largest = std::max(largest, bytes);
  }
  for (uint32_t i = 0; i < selection.uses_image.size(); ++i) {
    total += selection.uses_image[i] ? image_bytes(*plan.images()->Get(i)) : 0;
  }
  uint64_t most_while_loading = 0;
  for (const Preparation& preparation : selection.preparations) {
    uint64_t while_loading = 0;
    for (const ResourceId source : preparation.sources) {
      const uint64_t bytes = selection.uses(source) ? 0 : resource_bytes(plan, source);
      while_loading += bytes;
      largest = std::max(largest, bytes);
    }
    most_while_loading = std::max(most_while_loading, while_loading);
  }
  total += most_while_loading;
  return first_excess({{largest, device.limits.allocation_bytes, "bytes in a buffer"},
                       {total, device.memory_bytes, "bytes of device memory"}});
}

}  // namespace executorch_vulkan
