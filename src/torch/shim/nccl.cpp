// NCCL's process group. This file links against libtorch's CUDA part, so it is built as a library of its own, which
// the program carries inside it and loads only where that part exists.
#include "nccl.h"

#include <c10/util/Logging.h>

#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

void zrl_new_nccl_group(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                        std::chrono::milliseconds timeout, c10::intrusive_ptr<c10d::Backend>& group) {
  auto options = c10d::ProcessGroupNCCL::Options::create();
  options->timeout = timeout;
  // Copies use low-priority streams, so with this they never queue behind a collective.
  options->is_high_priority_stream = true;
  // Errors must be logged, because NCCL's watchdog ends the process and only its log says why.
  FLAGS_caffe2_log_level = std::min<int>(FLAGS_caffe2_log_level, c10::GLOG_ERROR);
  group = c10::make_intrusive<c10d::ProcessGroupNCCL>(store, rank, size, options);
}
