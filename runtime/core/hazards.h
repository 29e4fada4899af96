// Finds where dispatches need a barrier: wherever memory is used again and either use writes.
#pragma once

#include <cstdint>
#include <vector>

#include "program_generated.h"

namespace executorch_vulkan {

class HazardTracker {
 public:
  // Notes the dispatch's accesses, and returns whether a barrier must precede it.
  bool add(const format::Plan& plan, const format::Pipeline& pipeline, const format::Dispatch& dispatch);

  void clear() { pending_.clear(); }

 private:
  struct Use {
    uint32_t resource;
    bool is_image;
    bool writes;
    uint64_t begin;
    uint64_t end;
  };

  std::vector<Use> pending_;  // since the last barrier
};

}  // namespace executorch_vulkan
