// The inputs that are mutable buffers in ExecuTorch's memory. Methods share one if it has the same address.
#pragma once

#include <memory>
#include <vector>

#include "executor/arguments.h"
#include "executor/weights.h"

namespace executorch_vulkan {

struct HostStateMemory;

class HostStates {
 public:
  // `program` and `map` must outlive this.
  void create(const format::Program& program, const NamedDataMap* map);

  // Notes where each buffer lies. Restores the initial value of each that has not yet served this FreshState
  // request, unless that is 0.
  [[nodiscard]] Error update(Arguments arguments, uint64_t request);

 private:
  struct State {
    uint32_t input;
    const format::Argument* description;
    std::shared_ptr<HostStateMemory> memory;
  };

  const NamedDataMap* map_ = nullptr;
  std::vector<State> states_;
};

}  // namespace executorch_vulkan
