// A program's compute pipelines and their layouts.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "core/planner.h"
#include "gpu/device.h"

namespace executorch_vulkan {

struct PipelineLayout {
  Owned<VkDescriptorSetLayout> set;
  Owned<VkPipelineLayout> pipeline;
};

struct Pipeline {
  Owned<VkPipeline> handle;
  const PipelineLayout* layout = nullptr;
  std::vector<uint32_t> aliases;  // the storage buffers that are bound once more, after all else in the set
  bool can_split = false;         // a dispatch of it may be issued in parts
};

VkDescriptorType descriptor_type(format::Descriptor descriptor);

class Pipelines {
 public:
  using Work = std::function<Error()>;

  // Drops what `dispatches` do not use. Pipelines with a dispatch above `work_budget` will be made fit to be split.
  void expect(const Program& program, const Dispatches& dispatches, double work_budget);

  // Creates what these expected dispatches lack, on several threads, while this one runs `meanwhile`.
  // A pipeline that the driver refuses is marked in `failed`, and is not an error.
  [[nodiscard]] Error create(Device& device, const Limits& limits, const Program& program, const Dispatches& dispatches,
                             VkPipelineCache cache, std::vector<bool>& failed, const Work& meanwhile);

  void keep_only(const Dispatches& dispatches);

  const Pipeline& operator[](uint32_t index) const { return pipelines_[index]; }

 private:
  Error find_layout(Device& device, const format::Pipeline& description, Pipeline& pipeline);

  std::map<std::string, PipelineLayout> layouts_;
  std::vector<Pipeline> pipelines_;
};

}  // namespace executorch_vulkan
