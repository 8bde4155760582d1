// libtorch's profiler, the one behind torch.profiler.
#include <torch/csrc/autograd/profiler_kineto.h>

#include "boundary.h"

using namespace torch::autograd::profiler;

extern "C" {

char* zrl_trace_start(bool with_gpu) {
  return guarded([&] {
    const ProfilerConfig config(ProfilerState::KINETO);
    std::set<ActivityType> activities{ActivityType::CPU};
    if (with_gpu) activities.insert(ActivityType::CUDA);
    prepareProfiler(config, activities);
    enableProfiler(config, activities);
  });
}

char* zrl_trace_save(const char* path) {
  return guarded([&] { disableProfiler()->save(path); });
}

}  // extern "C"
