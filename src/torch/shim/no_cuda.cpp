#include "boundary.h"
#include "cuda.h"

constexpr const char* kNoCuda = "this zrl was built without CUDA";

c10::intrusive_ptr<c10d::Backend> make_nccl(const c10::intrusive_ptr<c10d::Store>&, int, int,
                                            std::chrono::milliseconds) {
  throw std::runtime_error(kNoCuda);
}

extern "C" char* zrl_cuda_select(int) { return strdup(kNoCuda); }

extern "C" char* zrl_cuda_peak_bytes(int, uint64_t*) { return strdup(kNoCuda); }
