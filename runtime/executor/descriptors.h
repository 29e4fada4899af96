// A descriptor set for each dispatch that a call can run, and the uniform buffer that carries a call's sizes.
#pragma once

#include <vector>

#include "executor/check_blocks.h"
#include "executor/resources.h"
#include "gpu/pipelines.h"

namespace executorch_vulkan {

class Descriptors {
 public:
  [[nodiscard]] Error create(const std::shared_ptr<Device>& device, const Program& program,
                             const Dispatches& dispatches, const Pipelines& pipelines, const Resources& resources);

  // `dispatch` is an index into `dispatches`.
  VkDescriptorSet set(uint32_t dispatch) const { return sets_[dispatch]; }

  const CheckBlocks& check_blocks() const { return check_blocks_; }

  [[nodiscard]] Error write_uniforms(const Selection& selection, const Choice& choice,
                                     const std::vector<int64_t>& slots);

 private:
  // Dispatches with the same list of slots share a block, as the layers of a transformer do.
  struct UniformBlock {
    VkDeviceSize offset;
    VkDeviceSize size;
    uint64_t written_in;
  };
  static constexpr uint32_t kNoBlock = UINT32_MAX;

  Error create_uniforms(const std::shared_ptr<Device>& device, const Dispatches& dispatches);
  Error create_sets(Device& device, const Program& program, const Dispatches& dispatches, const Pipelines& pipelines);
  void write_set(Device& device, const format::Pipeline& description, const Pipeline& pipeline,
                 const format::Dispatch& dispatch, uint32_t index, const Resources& resources) const;

  std::shared_ptr<Buffer> uniforms_;
  std::vector<UniformBlock> blocks_;
  std::vector<uint32_t> block_of_dispatch_;
  uint64_t write_count_ = 0;
  CheckBlocks check_blocks_;
  Owned<VkSampler> sampler_;
  Owned<VkDescriptorPool> pool_;
  std::vector<VkDescriptorSet> sets_;
};

}  // namespace executorch_vulkan
