#include "executor/loaded_plan.h"

#include "core/text.h"
#include "gpu/pipeline_cache.h"

namespace executorch_vulkan {

Error LoadedPlan::select_and_compile(const Options& options) {
  std::optional<ProgramTuning> tuning;
  if (!options.tuning_file.empty()) tuning = read_tuning(options.tuning_file, info, program->checksum());
  Preferences preferences{options.plan, split_text(options.prefer, ','), tuning ? &*tuning : nullptr,
                          std::vector<bool>(program->root().pipelines()->size()), options.check_saturation};
  const PipelineCache cache(*device, options.cache_dir, program->checksum());
  std::vector<bool> known_failures;
  do {
    known_failures = preferences.failed_pipelines;
    RETURN_IF_ERROR(select_plan(*program, info, preferences, selection));
    Dispatches dispatches = selection.dispatches;
    for (const Preparation& preparation : selection.preparations) dispatches.push_back(preparation.dispatch);
    RETURN_IF_ERROR(pipelines.create(*device, info.limits, *program, dispatches, cache.handle(), work_budget,
                                     preferences.failed_pipelines));
  } while (preferences.failed_pipelines != known_failures);
  cache.save();
  return Error::Ok;
}

}  // namespace executorch_vulkan
