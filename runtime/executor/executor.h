// One loaded delegate. Calls from several threads take turns.
#pragma once

#include <mutex>

#include "executor/recorder.h"

namespace executorch_vulkan {

class Executor {
 public:
  Executor() { ++statistics.programs; }
  ~Executor() { --statistics.programs; }

  // `map` must outlive the executor; `data` need not.
  [[nodiscard]] Error load(const void* data, size_t size, const NamedDataMap* map, const Origin& origin,
                           const Options& options);

  [[nodiscard]] Error execute(Arguments arguments, executorch::runtime::EventTracer* tracer);

  // False while the GPU may still use its memory, after a wait that failed. It must not be destroyed then.
  bool is_idle(uint32_t wait_ms) { return setup_.is_idle(wait_ms) && call_.is_idle(wait_ms); }

 private:
  Error accept(Arguments arguments);
  Error run(Arguments arguments, bool timed, et_timestamp_t& started, bool& recorded);
  Error report(bool timed, bool recorded);

  std::mutex mutex_;
  LoadedPlan plan_;
  Transfers transfers_;
  Timestamps timestamps_;
  Recorder recorder_{plan_, plan_.selection.dispatches, plan_.descriptors, call_};
  Commands setup_;  // uploads, preparation, resets and poison
  Commands call_;
  bool poisons_ = false;
  bool profiles_ = false;

  // Kept between calls, so that a call allocates nothing.
  std::vector<SizeInput> inputs_;
  std::vector<int64_t> slots_;
  std::vector<int64_t> chosen_slots_;  // what choice_ and the uniforms were made for
  bool has_choice_ = false;
  Choice choice_;
  std::vector<Copy> copies_;
  std::vector<uint32_t> saturated_steps_;
};

}  // namespace executorch_vulkan
