// The part of inject.c's library that makes Gloo's all-to-all fail or stick, for FAULT_CALLS=exchange.
//
// The simulated GPU's NCCL calls the same function. There, "frozen" stops the whole process, as a hung driver would.
#include <dlfcn.h>

#include <cstddef>
#include <stdexcept>

#define ALL_TO_ALL "_ZN4c10d16ProcessGroupGloo13alltoall_baseERN2at6TensorES3_RSt6vectorIlSaIlEES7_RKNS_15AllToAllOptionsE"

// This is passed as `c10::intrusive_ptr` is, so that libtorch's headers are not needed.
struct Work {
  void* pointer;
  ~Work() {}
};

extern "C" int fault(const char* calls, const char* path, size_t* bytes);
Work all_to_all(void*, void*, void*, void*, void*, void*) asm(ALL_TO_ALL);

Work all_to_all(void* group, void* output, void* input, void* received, void* sent, void* options) {
  size_t bytes = 0;
  if (fault("exchange", "an all-to-all", &bytes)) throw std::runtime_error("the all-to-all was refused");
  static const auto of_libtorch = reinterpret_cast<decltype(&all_to_all)>(dlsym(RTLD_NEXT, ALL_TO_ALL));
  return of_libtorch(group, output, input, received, sent, options);
}
