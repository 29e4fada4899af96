// Numbered jobs that other threads work through while the caller does something else.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstddef>
#include <functional>
#include <vector>

namespace executorch_vulkan {

class BackgroundJobs {
 public:
  // Starts `job(0)` to `job(count - 1)`, in order.
  BackgroundJobs(size_t count, std::function<void(size_t)> job);
  BackgroundJobs(const BackgroundJobs&) = delete;
  BackgroundJobs& operator=(const BackgroundJobs&) = delete;

  // Helps with what is left, which is everything if no thread could start, and waits for the rest.
  ~BackgroundJobs();

 private:
  static void* work(void* self);

  size_t count_;
  std::function<void(size_t)> job_;
  std::atomic<size_t> next_{0};
  std::vector<pthread_t> threads_;
};

}  // namespace executorch_vulkan
