// The fused RMSNorm, which libtorch has only for CUDA.
#include <ATen/native/layer_norm.h>
#include <torch/library.h>

#include "memory.h"
#include "report.h"

namespace sim {
namespace {

using at::Tensor;

// Checks the shapes with libtorch's own function, and returns the number of rows and their width.
std::pair<int64_t, int64_t> check_norm(const Tensor& input, at::IntArrayRef shape,
                                       const std::optional<Tensor>& weight) {
  TORCH_CHECK(weight.has_value() && weight->defined(), "the simulator lacks RMSNorm without a weight");
  // The real kernels read every operand through a pointer of the input's type.
  TORCH_CHECK(input.is_floating_point() && weight->scalar_type() == input.scalar_type(),
              "the fused RMSNorm needs a weight of its input's dtype");
  return at::native::_check_layer_norm_inputs(input, shape, *weight, *weight);
}

std::tuple<Tensor, Tensor> rms_norm(const Tensor& input, at::IntArrayRef shape, const std::optional<Tensor>& weight,
                                    std::optional<double> epsilon) {
  const char* name = "_fused_rms_norm";
  const auto [rows, width] = check_norm(input, shape, weight);
  const Tensor values = read_fp32(input.contiguous(), name).view({rows, width});
  const Tensor rstd =
      values.square().mean(1, true).add(epsilon.value_or(std::numeric_limits<float>::epsilon())).rsqrt();
  const Tensor output = values.mul(rstd).mul(read_fp32(*weight, name).flatten()).to(input.scalar_type());

  std::vector<int64_t> rstd_shape = input.sizes().vec();
  std::fill(rstd_shape.end() - shape.size(), rstd_shape.end(), 1);
  trace("other", name, input.nbytes() + weight->nbytes() + output.nbytes() + rstd.nbytes());
  return {to_device(output.view(input.sizes()), input.device(), name),
          to_device(rstd.view(rstd_shape), input.device(), name)};
}

std::tuple<Tensor, Tensor> rms_norm_backward(const Tensor& grad_output, const Tensor& input, at::IntArrayRef shape,
                                             const Tensor& rstd, const std::optional<Tensor>& weight,
                                             std::array<bool, 2> wanted) {
  const char* name = "_fused_rms_norm_backward";
  const auto [rows, width] = check_norm(input, shape, weight);
  TORCH_CHECK(grad_output.scalar_type() == input.scalar_type() && grad_output.numel() == input.numel(), name,
              " needs a gradient like its input");
  TORCH_CHECK(rstd.scalar_type() == at::kFloat && rstd.numel() == rows, name, " needs an fp32 rstd for each row");
  // libtorch makes the input and the weight contiguous, but not these two.
  if (!grad_output.is_contiguous() || !rstd.is_contiguous()) fatal(std::string(name) + " misreads a strided tensor");

  const Tensor gradient = read_fp32(grad_output, name).view({rows, width});
  const Tensor scale = read_fp32(rstd, name).view({rows, 1});
  const Tensor normed = read_fp32(input.contiguous(), name).view({rows, width}).mul(scale);
  const auto finish = [&](const Tensor& result, const Tensor& like) {
    trace("other", name, grad_output.nbytes() + input.nbytes() + rstd.nbytes() + like.nbytes());
    return to_device(result.to(like.scalar_type()).view(like.sizes()), like.device(), name);
  };

  // Each of the two gradients is a launch of its own.
  Tensor grad_input, grad_weight;
  if (wanted[0]) {
    const Tensor weighted = gradient.mul(read_fp32(*weight, name).flatten());
    grad_input = finish(weighted.sub(normed.mul(weighted.mul(normed).mean(1, true))).mul(scale), input);
  }
  if (wanted[1]) grad_weight = finish(gradient.mul(normed).sum(0), *weight);
  return {grad_input, grad_weight};
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("_fused_rms_norm", rms_norm);
  library.impl("_fused_rms_norm_backward", rms_norm_backward);
}

}  // namespace sim
