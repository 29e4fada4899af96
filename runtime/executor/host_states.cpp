#include "executor/host_states.h"

#include <atomic>
#include <map>
#include <mutex>

namespace executorch_vulkan {

struct HostStateMemory {
  const void* address = nullptr;
  // Until a method that writes it has run, it may be a reader's constant, in read-only memory.
  std::atomic<bool> is_written{false};
  std::atomic<uint64_t> last_reset{0};  // the FreshState request that it has served
};

namespace {

// An address is forgotten with the last program that was given it.
class HostStateRegistry {
 public:
  static HostStateRegistry& instance() {
    static auto* const registry = new HostStateRegistry;
    return *registry;
  }

  std::shared_ptr<HostStateMemory> at(const void* address) {
    const std::lock_guard lock(mutex_);
    for (auto entry = known_.begin(); entry != known_.end();) {
      entry = entry->second.expired() ? known_.erase(entry) : std::next(entry);
    }
    if (auto memory = known_[address].lock(); memory != nullptr) return memory;
    auto memory = std::make_shared<HostStateMemory>();
    memory->address = address;
    known_[address] = memory;
    return memory;
  }

 private:
  std::mutex mutex_;
  std::map<const void*, std::weak_ptr<HostStateMemory>> known_;
};

}  // namespace

void HostStates::create(const format::Program& program, const NamedDataMap* map) {
  map_ = map;
  for (uint32_t i = 0; i < program.inputs()->size(); ++i) {
    const format::Argument* description = program.inputs()->Get(i);
    if (description->host_state() != format::HostState::None) states_.push_back({i, description, nullptr});
  }
}

Error HostStates::update(Arguments arguments, uint64_t request) {
  for (State& state : states_) {
    const Tensor& tensor = arguments[state.input]->toTensor();
    if (tensor.numel() == 0) continue;
    if (state.memory == nullptr || state.memory->address != tensor.const_data_ptr())
      state.memory = HostStateRegistry::instance().at(tensor.const_data_ptr());
    HostStateMemory& memory = *state.memory;
    if (state.description->host_state() == format::HostState::Written) memory.is_written = true;
    if (!memory.is_written || memory.last_reset >= request) continue;
    RETURN_IF_ERROR(restore(map_, *state.description, tensor));
    memory.last_reset = request;
  }
  return Error::Ok;
}

}  // namespace executorch_vulkan
