// What an app can call. Linking the library is enough to run models: it registers itself with ExecuTorch.
// Options are ExecuTorch backend options, under the backend id below.
#pragma once

#include <executorch/runtime/core/error.h>

#include <cstddef>
#include <cstdint>

#define EXECUTORCH_VULKAN_API __attribute__((visibility("default")))

namespace executorch_vulkan {

inline constexpr char kBackendId[] = "VulkanAotBackend";

// Only needed where the linker drops the library's initialiser. Calling it again does nothing.
EXECUTORCH_VULKAN_API executorch::runtime::Error register_backend();

// The cause of this thread's latest failure in the backend, or "".
EXECUTORCH_VULKAN_API const char* last_error();

// While one exists, methods executed on this thread start from their initial state (an empty KV cache).
// Each state buffer is reset once, by the first call that uses it.
class EXECUTORCH_VULKAN_API FreshState {
 public:
  FreshState();
  ~FreshState();
  FreshState(const FreshState&) = delete;
  FreshState& operator=(const FreshState&) = delete;

 private:
  uint64_t outer_request_;
};

// Memory that the GPU reads and writes itself: an input or output in it skips the staging copy.
// It belongs to the device that the process-wide options select. Returns null on failure.
EXECUTORCH_VULKAN_API void* allocate_host_memory(size_t bytes);
EXECUTORCH_VULKAN_API void free_host_memory(void* memory);

}  // namespace executorch_vulkan
