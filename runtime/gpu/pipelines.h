// A program's compute pipelines and their layouts.
#pragma once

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
  // Creates, in one batch, what `dispatches` use and is missing, and drops the rest. A pipeline that the
  // driver refuses is marked in `failed`, and is not an error. Those with a dispatch above `work_budget` can be split.
  [[nodiscard]] Error create(Device& device, const Limits& limits, const Program& program, const Dispatches& dispatches,
                             VkPipelineCache cache, double work_budget, std::vector<bool>& failed);

  void keep_only(const Dispatches& dispatches);

  const Pipeline& operator[](uint32_t index) const { return pipelines_[index]; }

 private:
  Error find_layout(Device& device, const format::Pipeline& description, Pipeline& pipeline);

  std::map<std::string, PipelineLayout> layouts_;
  std::vector<Pipeline> pipelines_;
};

}  // namespace executorch_vulkan
