#include "executor/descriptors.h"

#include <cinttypes>
#include <cstring>
#include <map>
#include <string_view>

namespace executorch_vulkan {

Error Descriptors::create(const std::shared_ptr<Device>& device, const Program& program, const Dispatches& dispatches,
                          const Pipelines& pipelines, const Resources& resources) {
  if (dispatches.empty()) return Error::Ok;
  RETURN_IF_ERROR(create_uniforms(device, dispatches));
  RETURN_IF_ERROR(check_blocks_.create(device, program, dispatches));
  RETURN_IF_ERROR(create_sets(*device, program, dispatches, pipelines));
  for (uint32_t i = 0; i < sets_.size(); ++i) {
    const format::Dispatch& dispatch = *dispatches[i];
    write_set(*device, *program.root().pipelines()->Get(dispatch.pipeline()), pipelines[dispatch.pipeline()], dispatch,
              i, resources);
  }
  return Error::Ok;
}

Error Descriptors::create_uniforms(const std::shared_ptr<Device>& device, const Dispatches& dispatches) {
  std::map<std::string_view, uint32_t> known;
  VkDeviceSize total = 0;
  for (const format::Dispatch* dispatch : dispatches) {
    const std::string_view slots(reinterpret_cast<const char*>(dispatch->uniforms()->data()),
                                 size_t{dispatch->uniforms()->size()} * 4);
    if (slots.empty()) {
      block_of_dispatch_.push_back(kNoBlock);
      continue;
    }
    const auto [entry, is_new] = known.emplace(slots, blocks_.size());
    block_of_dispatch_.push_back(entry->second);
    if (!is_new) continue;
    blocks_.push_back({total, round_up(slots.size(), 16), 0});
    total += round_up(slots.size(), kAlignment);
  }
  if (total == 0) return Error::Ok;
  RETURN_IF_ERROR(create_host_buffer(device, total, Placement::Uniform, uniforms_));
  std::memset(uniforms_->mapped(), 0, total);
  return Error::Ok;
}

Error Descriptors::create_sets(Device& device, const Program& program, const Dispatches& dispatches,
                               const Pipelines& pipelines) {
  const auto count = static_cast<uint32_t>(dispatches.size());
  std::vector<VkDescriptorPoolSize> sizes = {{VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER, count}};
  uint32_t counts[3] = {};
  std::vector<VkDescriptorSetLayout> layouts;
  for (const format::Dispatch* dispatch : dispatches) {
    const format::Pipeline& pipeline = *program.root().pipelines()->Get(dispatch->pipeline());
    const auto& descriptors = *pipeline.descriptors();
    for (uint32_t i = 0; i < descriptors.size(); ++i) ++counts[descriptors.GetEnum<uint8_t>(i)];
    const size_t more_buffers = (pipeline.has_check_block() ? 1 : 0) + pipelines[dispatch->pipeline()].aliases.size();
    counts[static_cast<uint8_t>(format::Descriptor::StorageBuffer)] += static_cast<uint32_t>(more_buffers);
    layouts.push_back(pipelines[dispatch->pipeline()].layout->set.get());
  }
  for (uint8_t type = 0; type < 3; ++type) {
    if (counts[type] != 0) sizes.push_back({descriptor_type(static_cast<format::Descriptor>(type)), counts[type]});
  }
  if (counts[static_cast<uint8_t>(format::Descriptor::SampledImage)] != 0) {
    auto sampler = make<VkSamplerCreateInfo>(VK_STRUCTURE_TYPE_SAMPLER_CREATE_INFO);
    sampler.addressModeU = sampler.addressModeV = sampler.addressModeW = VK_SAMPLER_ADDRESS_MODE_CLAMP_TO_EDGE;
    CREATE_VULKAN(device, Sampler, sampler, sampler_);
  }
  auto pool = make<VkDescriptorPoolCreateInfo>(VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO);
  pool.maxSets = count;
  pool.poolSizeCount = static_cast<uint32_t>(sizes.size());
  pool.pPoolSizes = sizes.data();
  CREATE_VULKAN(device, DescriptorPool, pool, pool_);
  auto info = make<VkDescriptorSetAllocateInfo>(VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO);
  info.descriptorPool = pool_.get();
  info.descriptorSetCount = count;
  info.pSetLayouts = layouts.data();
  sets_.resize(count);
  CALL_VULKAN(device, AllocateDescriptorSets, device.handle(), &info, sets_.data());
  return Error::Ok;
}

void Descriptors::write_set(Device& device, const format::Pipeline& description, const Pipeline& pipeline,
                            const format::Dispatch& dispatch, uint32_t index, const Resources& resources) const {
  const size_t most = dispatch.bindings()->size() + 2 + pipeline.aliases.size();
  std::vector<VkWriteDescriptorSet> updates(most);
  std::vector<VkDescriptorBufferInfo> buffers(most);
  std::vector<VkDescriptorImageInfo> images(most);
  uint32_t count = 0;
  const auto add = [&](VkDescriptorType type, bool is_buffer) {
    VkWriteDescriptorSet& update = updates[count] = make<VkWriteDescriptorSet>(VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET);
    update.dstSet = sets_[index];
    update.dstBinding = count;
    update.descriptorCount = 1;
    update.descriptorType = type;
    update.pBufferInfo = is_buffer ? &buffers[count] : nullptr;
    update.pImageInfo = is_buffer ? nullptr : &images[count];
    ++count;
  };
  for (const format::Binding* binding : *dispatch.bindings()) {
    const auto descriptor = description.descriptors()->GetEnum<format::Descriptor>(count);
    const bool is_buffer = descriptor == format::Descriptor::StorageBuffer;
    if (is_buffer) {
      buffers[count] = {resources.buffer(binding->resource()).handle.get(), binding->offset(), binding->size()};
    } else {
      images[count] = {sampler_.get(), resources.image(binding->resource()).view.get(), VK_IMAGE_LAYOUT_GENERAL};
    }
    add(descriptor_type(descriptor), is_buffer);
  }
  if (block_of_dispatch_[index] != kNoBlock) {
    const UniformBlock& block = blocks_[block_of_dispatch_[index]];
    buffers[count] = {uniforms_->handle.get(), block.offset, block.size};
    add(VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER, true);
  }
  if (description.has_check_block()) {
    buffers[count] = check_blocks_.block(index);
    add(VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, true);
  }
  for (const uint32_t binding : pipeline.aliases) {
    buffers[count] = buffers[binding];
    add(VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, true);
  }
  if (count != 0) device.vk.UpdateDescriptorSets(device.handle(), count, updates.data(), 0, nullptr);
}

Error Descriptors::write_uniforms(const Selection& selection, const Choice& choice, const std::vector<int64_t>& slots) {
  if (uniforms_ == nullptr) return Error::Ok;
  ++write_count_;
  for (const Launch& launch : choice.launches) {
    if (block_of_dispatch_[launch.dispatch] == kNoBlock) continue;
    UniformBlock& block = blocks_[block_of_dispatch_[launch.dispatch]];
    if (std::exchange(block.written_in, write_count_) == write_count_) continue;
    auto* word = reinterpret_cast<int32_t*>(uniforms_->mapped() + block.offset);
    for (const uint32_t slot : *selection.dispatches[launch.dispatch]->uniforms()) {
      if (slots[slot] < INT32_MIN || slots[slot] > INT32_MAX) {
        return fail(Error::InvalidArgument, "step %s needs the value %" PRId64 ", which does not fit in 32 bits",
                    selection.plan->steps()->Get(launch.step)->name()->c_str(), slots[slot]);
      }
      *word++ = static_cast<int32_t>(slots[slot]);
    }
  }
  return uniforms_->flush(0, uniforms_->size);
}

}  // namespace executorch_vulkan
