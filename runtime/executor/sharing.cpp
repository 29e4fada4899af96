#include "executor/sharing.h"

#include <executorch_vulkan/backend.h>

#include <algorithm>
#include <cinttypes>

#include "core/tables.h"

namespace executorch_vulkan {
namespace {

thread_local uint64_t current_request = 0;
std::atomic<uint64_t> request_count{0};

std::string data_key(const Device& device, const format::Data& data) {
  return format_text("%p %" PRIx64 " %" PRIx64 " ", static_cast<const void*>(&device), data.size(), data.checksum()) +
         data.key()->str();
}

std::string derived_key(const Device& device, const flatbuffers::String& key) {
  return format_text("%p derived ", static_cast<const void*>(&device)) + key.str();
}

std::string constant_key(const Device& device, const format::Buffer& buffer) {
  return format_text("buffer %u ", buffer.size()) +
         (is_derived(buffer) ? derived_key(device, *buffer.name()) : data_key(device, *buffer.data()));
}

std::string constant_key(const Device& device, const format::Image& image) {
  return format_text("image %d %d %u %u %u ", static_cast<int>(image.format()), image.dimensions(), image.width(),
                     image.height(), image.depth()) +
         (is_derived(image) ? derived_key(device, *image.derived_key()) : data_key(device, *image.data()));
}

template <typename Resource>
std::shared_ptr<Resource> find_constant(const std::map<std::string, std::weak_ptr<void>>& constants,
                                        const std::string& key) {
  const auto found = constants.find(key);
  return found == constants.end() ? nullptr : std::static_pointer_cast<Resource>(found->second.lock());
}

bool may_share(const StateLease& a, const StateLease& b) {
  return a.device == b.device && a.key == b.key && a.origin.is_same_load(b.origin);
}

}  // namespace

bool Origin::is_same_load(const Origin& other) const {
  if (!scope.empty() || !other.scope.empty()) return scope == other.scope;
  return first_key == other.first_key &&
         (allocator == other.allocator || (data_map != nullptr && data_map == other.data_map));
}

SharedResources& SharedResources::instance() {
  static auto* const shared = new SharedResources;
  return *shared;
}

std::shared_ptr<Buffer> SharedResources::find(const Device& device, const format::Buffer& constant) const {
  return find_constant<Buffer>(constants_, constant_key(device, constant));
}

std::shared_ptr<Image> SharedResources::find(const Device& device, const format::Image& constant) const {
  return find_constant<Image>(constants_, constant_key(device, constant));
}

void SharedResources::publish(const Device& device, const format::Buffer& constant,
                              const std::shared_ptr<Buffer>& buffer) {
  constants_[constant_key(device, constant)] = buffer;
}

void SharedResources::publish(const Device& device, const format::Image& constant,
                              const std::shared_ptr<Image>& image) {
  constants_[constant_key(device, constant)] = image;
}

std::shared_ptr<StateBuffer> SharedResources::find_state(const StateLease& wanted) const {
  std::vector<std::shared_ptr<StateBuffer>> offered;
  std::vector<std::shared_ptr<StateBuffer>> taken;
  for (const auto& weak : leases_) {
    const auto lease = weak.lock();
    if (lease == nullptr || lease->name != wanted.name || !may_share(*lease, wanted)) continue;
    const bool is_second_copy = wanted.origin.scope.empty() && lease->origin.method == wanted.origin.method;
    (is_second_copy ? taken : offered).push_back(lease->state);
  }
  for (const auto& state : offered) {
    if (std::find(taken.begin(), taken.end(), state) == taken.end()) return state;
  }
  return nullptr;
}

std::shared_ptr<StateLease> SharedResources::find_mismatch(const StateLease& wanted) const {
  const auto buffer_name = [](const StateLease& lease) { return lease.name.substr(0, lease.name.find(": ")); };
  for (const auto& weak : leases_) {
    auto lease = weak.lock();
    if (lease == nullptr || lease->name == wanted.name || !may_share(*lease, wanted)) continue;
    if (buffer_name(*lease) == buffer_name(wanted)) return lease;
  }
  return nullptr;
}

std::shared_ptr<std::mutex> SharedResources::state_mutex(const StateLease& wanted) const {
  for (const auto& weak : leases_) {
    const auto lease = weak.lock();
    if (lease != nullptr && may_share(*lease, wanted)) return lease->state->mutex;
  }
  return std::make_shared<std::mutex>();
}

void SharedResources::forget_freed() {
  for (auto entry = constants_.begin(); entry != constants_.end();) {
    entry = entry->second.expired() ? constants_.erase(entry) : std::next(entry);
  }
  leases_.erase(std::remove_if(leases_.begin(), leases_.end(), [](const auto& lease) { return lease.expired(); }),
                leases_.end());
}

uint64_t fresh_state_request() { return current_request; }

FreshState::FreshState() : outer_request_(current_request) { current_request = ++request_count; }

FreshState::~FreshState() { current_request = outer_request_; }

}  // namespace executorch_vulkan
