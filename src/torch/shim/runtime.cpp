// Operators and settings that tch does not bind.
#include <ATen/TensorIterator.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <c10/util/Logging.h>
#include <torch/headeronly/version.h>

#include "boundary.h"

extern "C" {

void zrl_text_free(char* text) { free(text); }

const char* zrl_torch_version() { return TORCH_VERSION; }

// Silences c10d, which logs a stack trace for each error that it also throws. zrl reports those errors itself.
void zrl_quieten_logs() {
  if (getenv("TORCH_CPP_LOG_LEVEL") == nullptr) FLAGS_caffe2_log_level = c10::GLOG_FATAL;
}

// Calls `work` on up to `threads` of libtorch's threads. This uses a TensorIterator, whose loop is compiled into
// libtorch. at::parallel_for is a template, and would need this file to be built with the same OpenMP as libtorch.
char* zrl_on_threads(int64_t threads, void (*work)(const void*), const void* context) {
  return guarded([&] {
    const at::Tensor places = at::empty({threads}, at::kByte);
    auto iterator = at::TensorIterator::borrowing_nullary_op(places);
    iterator.for_each([&](char**, const int64_t*, int64_t, int64_t) { work(context); }, /*grain_size=*/1);
  });
}

// `tensors` holds weights, gradient, first moment and second moment, `count` times over.
char* zrl_fused_adamw(const at::Tensor* const* tensors, size_t count, int64_t step, double lr, double beta1,
                      double beta2, double epsilon, double weight_decay, double gradient_divisor) {
  return guarded([&] {
    std::vector<at::Tensor> lists[4];
    for (size_t i = 0; i < 4 * count; i++) lists[i % 4].push_back(*tensors[i]);
    const auto options = tensors[0]->options();
    const std::vector<at::Tensor> steps(count, at::full({}, step, options));
    std::optional<at::Tensor> divisor;
    if (gradient_divisor != 1) divisor = at::full({}, gradient_divisor, options);
    at::_fused_adamw_(lists[0], lists[1], lists[2], lists[3], {}, steps, lr, beta1, beta2, weight_decay, epsilon,
                      /*amsgrad=*/false, /*maximize=*/false, divisor);
  });
}

}  // extern "C"
