#include "gpu/fork.h"

#include <unistd.h>

#include <atomic>

namespace executorch_vulkan {
namespace {

std::atomic<pid_t> opening_process{0};

}  // namespace

void note_vulkan_is_open() {
  if (opening_process == 0) opening_process = getpid();
}

bool is_forked() { return opening_process != 0 && opening_process != getpid(); }

Error refuse_if_forked() {
  if (!is_forked()) return Error::Ok;
  return fail(Error::InvalidState,
              "this process was forked from one that had opened Vulkan, which does not survive a fork: fork before "
              "the first load, or start the process anew (in Python, with multiprocessing's 'spawn')");
}

}  // namespace executorch_vulkan
