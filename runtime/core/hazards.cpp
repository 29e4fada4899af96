#include "core/hazards.h"

#include "core/tables.h"

namespace executorch_vulkan {

bool HazardTracker::add(const format::Plan& plan, const format::Pipeline& pipeline, const format::Dispatch& dispatch) {
  // One needless barrier among this many independent accesses costs nothing, and keeps recording linear.
  constexpr size_t kMaxPending = 1024;
  const size_t earlier = pending_.size();
  bool conflicts = earlier > kMaxPending;
  for (uint32_t i = 0; i < dispatch.bindings()->size(); ++i) {
    const format::Binding& binding = *dispatch.bindings()->Get(i);
    const bool is_image = pipeline.descriptors()->GetEnum<format::Descriptor>(i) != format::Descriptor::StorageBuffer;
    if (!is_image && is_constant(*plan.buffers()->Get(binding.resource()))) continue;
    const uint64_t begin = is_image ? 0 : binding.offset();
    const Use use{binding.resource(), is_image, writes(binding), begin, begin + (is_image ? 1 : binding.size())};
    for (size_t j = 0; j < earlier && !conflicts; ++j) {
      const Use& other = pending_[j];
      conflicts = other.resource == use.resource && other.is_image == is_image && (other.writes || use.writes) &&
                  other.begin < use.end && use.begin < other.end;
    }
    pending_.push_back(use);
  }
  if (conflicts) pending_.erase(pending_.begin(), pending_.begin() + static_cast<ptrdiff_t>(earlier));
  return conflicts;
}

}  // namespace executorch_vulkan
