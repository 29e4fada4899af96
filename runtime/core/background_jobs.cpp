#include "core/background_jobs.h"

#include <algorithm>
#include <thread>

namespace executorch_vulkan {
namespace {

constexpr size_t kMostThreads = 7;  // each holds a compiler's memory
// A main thread's. Drivers' compilers recurse, and macOS would give 512 KiB.
constexpr size_t kStackBytes = 8U << 20;

}  // namespace

// Not std::thread, which cannot set a stack's size, and throws if it cannot start.
BackgroundJobs::BackgroundJobs(size_t count, std::function<void(size_t)> job) : count_(count), job_(std::move(job)) {
  const size_t spare_cores = std::max(std::thread::hardware_concurrency(), 2U) - 1;
  pthread_attr_t attributes;
  if (pthread_attr_init(&attributes) != 0) return;
  pthread_attr_setstacksize(&attributes, kStackBytes);
  while (threads_.size() < std::min({count, spare_cores, kMostThreads})) {
    pthread_t thread{};
    if (pthread_create(&thread, &attributes, work, this) != 0) break;
    threads_.push_back(thread);
  }
  pthread_attr_destroy(&attributes);
}

BackgroundJobs::~BackgroundJobs() {
  work(this);
  for (pthread_t thread : threads_) pthread_join(thread, nullptr);
}

void* BackgroundJobs::work(void* self) {
  auto& jobs = *static_cast<BackgroundJobs*>(self);
  for (size_t number = jobs.next_++; number < jobs.count_; number = jobs.next_++) jobs.job_(number);
  return nullptr;
}

}  // namespace executorch_vulkan
