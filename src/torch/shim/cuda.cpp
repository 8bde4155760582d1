#include "cuda.h"

#include <ATen/Context.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/Logging.h>

#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "boundary.h"

c10::intrusive_ptr<c10d::Backend> make_nccl(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                            std::chrono::milliseconds timeout) {
  auto options = c10d::ProcessGroupNCCL::Options::create();
  options->timeout = timeout;
  // Copies take their streams from the other pool, and so never queue behind a collective.
  options->is_high_priority_stream = true;
  // NCCL's watchdog ends the process, and its log is all that says why.
  FLAGS_caffe2_log_level = std::min<int>(FLAGS_caffe2_log_level, c10::GLOG_ERROR);
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(store, rank, size, options);
}

extern "C" char* zrl_cuda_select(int device) {
  return guarded([&] {
    at::globalContext().lazyInitDevice(at::kCUDA);
    // Some containers turn it on, and fp32 would then keep only ten bits.
    at::globalContext().setAllowTF32CuBLAS(false);
    c10::cuda::set_device(static_cast<c10::DeviceIndex>(device), /*force=*/true);
  });
}

extern "C" char* zrl_cuda_peak_bytes(int device, uint64_t* bytes) {
  return guarded([&] {
    const auto stats = c10::cuda::CUDACachingAllocator::getDeviceStats(static_cast<c10::DeviceIndex>(device));
    *bytes = stats.reserved_bytes[static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE)].peak;
  });
}
