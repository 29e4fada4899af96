// usage: run_model MODEL.pte CACHE_FOLDER. Runs a model of one float input on ones, and prints its first output.
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/platform/runtime.h>

#include <algorithm>
#include <cstdio>
#include <vector>

using executorch::extension::Module;
using executorch::runtime::Error;

int main(int argc, char** argv) {
  if (argc != 3) {
    std::fputs("usage: run_model MODEL.pte CACHE_FOLDER\n", stderr);
    return 2;
  }
  executorch::runtime::runtime_init();

  // Nothing here names the backend's library: linking it has registered it. Failures log their cause.
  executorch::runtime::BackendOptions<1> options;
  options.set_option("cache_dir", argv[2]);
  if (executorch::runtime::set_option("VulkanAotBackend", options.view()) != Error::Ok) return 1;

  Module module(argv[1], Module::LoadMode::Mmap);
  const auto method = module.method_meta("forward");
  if (!method.ok()) return 1;
  const auto input = method->input_tensor_meta(0);
  if (!input.ok()) return 1;

  const auto outputs = module.forward(executorch::extension::ones({input->sizes().begin(), input->sizes().end()}));
  if (!outputs.ok()) return 1;
  const auto& output = outputs->at(0).toTensor();
  for (ssize_t i = 0; i < std::min<ssize_t>(output.numel(), 4); ++i)
    std::printf("%g\n", output.const_data_ptr<float>()[i]);
  return 0;
}
