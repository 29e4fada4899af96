#include "executor/check_blocks.h"

#include <algorithm>

namespace executorch_vulkan {
namespace {

// The words of a block, as shaders/checks.glsl declares them.
constexpr uint32_t kStrayAccess = 0;
constexpr uint32_t kSaturated = 1;
constexpr uint32_t kExtents = 2;

VkDeviceSize block_bytes(const format::Dispatch& dispatch) {
  return round_up(VkDeviceSize{4} * (kExtents + flatbuffers::VectorLength(dispatch.extents())), kAlignment);
}

}  // namespace

Error CheckBlocks::create(const std::shared_ptr<Device>& device, const Program& program, const Dispatches& dispatches) {
  const auto has_block = [&](const format::Dispatch* dispatch) {
    return program.root().pipelines()->Get(dispatch->pipeline())->has_check_block();
  };
  if (std::none_of(dispatches.begin(), dispatches.end(), has_block)) return Error::Ok;
  program_ = &program;
  dispatches_ = dispatches;
  VkDeviceSize total = 0;
  for (const format::Dispatch* dispatch : dispatches) {
    offsets_.push_back(total);
    total += block_bytes(*dispatch);
  }
  return create_host_buffer(device, total, Placement::Unified, buffer_);
}

VkDescriptorBufferInfo CheckBlocks::block(uint32_t dispatch) const {
  return {buffer_->handle.get(), offsets_[dispatch], block_bytes(*dispatches_[dispatch])};
}

Error CheckBlocks::arm(const std::vector<Launch>& launches, const std::vector<int64_t>* slots) const {
  if (buffer_ == nullptr) return Error::Ok;
  for (const Launch& launch : launches) {
    int32_t* word = std::fill_n(words(launch.dispatch), kExtents, 0);
    const auto* extents = dispatches_[launch.dispatch]->extents();
    if (extents == nullptr) continue;
    for (const uint32_t slot : *extents) {
      const int64_t extent = slots != nullptr ? (*slots)[slot] : program_->sizes().bounds(slot).low;
      *word++ = static_cast<int32_t>(std::clamp<int64_t>(extent, 0, INT32_MAX));
    }
  }
  return buffer_->flush(0, buffer_->size);
}

Error CheckBlocks::read(const std::vector<Launch>& launches, const format::Plan* plan,
                        std::vector<uint32_t>& saturated_steps) const {
  saturated_steps.clear();
  if (buffer_ == nullptr) return Error::Ok;
  RETURN_IF_ERROR(buffer_->invalidate(0, buffer_->size));
  for (const Launch& launch : launches) {
    const bool is_listed = !saturated_steps.empty() && saturated_steps.back() == launch.step;
    if (words(launch.dispatch)[kSaturated] != 0 && !is_listed) saturated_steps.push_back(launch.step);
    const auto access = static_cast<uint32_t>(words(launch.dispatch)[kStrayAccess]);
    if (access == 0) continue;
    const format::Program& root = program_->root();
    const format::Pipeline& pipeline = *root.pipelines()->Get(dispatches_[launch.dispatch]->pipeline());
    const std::string where =
        plan != nullptr ? "in step " + plan->steps()->Get(launch.step)->name()->str() : "while deriving a constant";
    return fail(Error::Internal, "out of bounds: %s %s outside its tensor%u %s",
                root.shaders()->Get(pipeline.shader())->name()->c_str(), access % 2 == 0 ? "wrote" : "read",
                (access - 1) / 2, where.c_str());
  }
  return Error::Ok;
}

}  // namespace executorch_vulkan
