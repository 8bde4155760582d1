// The part of NVIDIA's driver API that lists the GPUs. It needs no libtorch, so the tests also build it alone, as a
// machine whose GPUs libtorch cannot use.
#include <cstdio>
#include <functional>

#include "settings.h"

namespace {

constexpr int kSuccess = 0;
constexpr int kNoDevice = 100;
constexpr int kMajorCapabilityAttribute = 75;
constexpr int kCuda13 = 13000;

template <class T, class Value>
int answer(T* place, Value value) {
  *place = value;
  return kSuccess;
}

}  // namespace

extern "C" {

int cuInit(unsigned) { return sim::settings().gpus > 0 ? kSuccess : kNoDevice; }

int cuDriverGetVersion(int* version) { return answer(version, kCuda13); }

int cuDeviceGetCount(int* count) { return answer(count, sim::settings().gpus); }

int cuDeviceGet(int* device, int ordinal) { return answer(device, ordinal); }

int cuDeviceGetAttribute(int* value, int attribute, int) {
  return answer(value, attribute == kMajorCapabilityAttribute ? sim::settings().major_capability : 0);
}

int cuDeviceGetName(char* name, int length, int) {
  // zrl looks a GPU's peak rate up by its name.
  std::snprintf(name, length, "Simulated GPU%s", sim::settings().major_capability == 9 ? " like H100" : "");
  return kSuccess;
}

// A GPU with a faulty kernel is another GPU, so that no verdict on a sound one is applied to it.
int cuDeviceGetUuid_v2(char* uuid, int device) {
  const sim::Settings& settings = sim::settings();
  const std::string fault = device == settings.gpus - 1 ? settings.wrong_kernel + settings.kernel_fault : "";
  std::snprintf(uuid, 16, "%015zx", std::hash<std::string>{}(fault) >> 4);
  return kSuccess;
}

int cuDeviceTotalMem_v2(size_t* bytes, int) { return answer(bytes, sim::settings().memory_bytes); }

int cuGetErrorName(int, const char** name) { return answer(name, "CUDA_ERROR_SIMULATED"); }

int cuGetErrorString(int, const char** text) { return answer(text, "the simulated driver refused the call"); }

}  // extern "C"
