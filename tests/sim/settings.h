// The environment variables that describe the simulated machine. README.md explains each.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string>

namespace sim {

inline std::string text_setting(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

inline int64_t number_setting(const char* name, int64_t fallback) {
  const std::string value = text_setting(name);
  return value.empty() ? fallback : std::stoll(value);
}

struct Settings {
  int gpus = number_setting("SIM_GPUS", 1);
  int major_capability = number_setting("SIM_SM", 9);
  int64_t memory_bytes = number_setting("SIM_MEMORY", int64_t{80} << 30);
  int64_t bytes_of_other_processes = number_setting("SIM_MEMORY_IN_USE", 0);
  int64_t failing_allocation = number_setting("SIM_OOM_AT", 0);
  int failing_gpu = number_setting("SIM_OOM_GPU", gpus - 1);
  std::string wrong_kernel = text_setting("SIM_WRONG_KERNEL");
  std::string kernel_fault = text_setting("SIM_KERNEL_FAULT");
  std::string nccl_error = text_setting("SIM_NCCL_ERROR");
  int64_t bytes_of_a_communicator = number_setting("SIM_NCCL_MEMORY", 0);
  std::string trace_file = text_setting("SIM_TRACE");
  std::string state_folder = text_setting("SIM_STATE");
};

inline const Settings& settings() {
  static const auto& read = *new Settings;
  return read;
}

}  // namespace sim
