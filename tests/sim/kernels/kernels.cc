// Compiles zrl's CUDA kernels, unchanged, as host C++. sim.mk builds this file once for each DTYPE.
#include <cmath>
#include <cstring>
#include <tuple>

#include "launch.h"
#include "threads.h"

namespace {

template <class To, class From>
To with_bits_of(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}

template <class T, bool kReads, bool kWrites>
struct View;

template <class Scalar>
Scalar bind(Scalar value, const sim::BindOperand&) {
  return value;
}

template <class T, bool kReads, bool kWrites>
View<T, kReads, kWrites> bind(View<T, kReads, kWrites> view, const sim::BindOperand& bind_operand) {
  constexpr int64_t kBytes = sizeof(T);
  view.data = static_cast<T*>(
      bind_operand({view.data, view.rows, view.columns * kBytes, view.stride * kBytes, kBytes, kReads, kWrites}));
  return view;
}

template <class T, bool kReads, bool kWrites>
void count_access(const View<T, kReads, kWrites>&, int elements) {
  if constexpr (!kReads) sim::count_store(elements * sizeof(T));
}

template <class... Arguments, size_t... kIndices>
std::function<void()> bind_all(void (*kernel)(Arguments...), void** arguments, const sim::BindOperand& bind_operand,
                               std::index_sequence<kIndices...>) {
  const std::tuple<Arguments...> bound{bind(*static_cast<Arguments*>(arguments[kIndices]), bind_operand)...};
  return [kernel, bound] { std::apply(kernel, bound); };
}

template <class... Arguments>
sim::Kernel describe(const char* family, unsigned max_threads, void (*kernel)(Arguments...)) {
  const auto run = [=](sim::Dim3 grid, unsigned threads, void** arguments, const sim::BindOperand& bind_operand) {
    sim::run_grid(family, grid, threads,
                  bind_all(kernel, arguments, bind_operand, std::index_sequence_for<Arguments...>()));
  };
  return {family, "other", max_threads, {sizeof(Arguments)...}, run};
}

#define TEXT_OF_TOKEN(token) #token
#define TEXT_OF(name) TEXT_OF_TOKEN(name)
#define KERNEL(name, max_threads, ...)                                                              \
  void name(__VA_ARGS__);                                                                           \
  const bool name##_is_registered =                                                                 \
      sim::register_kernel(TEXT_OF(WITH_DTYPE(name, DTYPE)), describe(#name, max_threads, name)); \
  void name(__VA_ARGS__)
#define CHECK_ACCESS(view, row, column, count)                                         \
  if (row < 0 || row >= view.rows || column < 0 || column + count > view.columns) { \
    sim::out_of_bounds(__func__, row, column);                                         \
  }                                                                                    \
  count_access(view, count)
#define UNROLL

#define __device__
#define __forceinline__ inline __attribute__((always_inline))
// Blocks run one after another, so they can share one copy.
#define __shared__ static
#define threadIdx sim::place.thread_index
#define blockIdx sim::place.block_index
#define blockDim sim::place.block
#define gridDim sim::place.grid
#define __syncthreads sim::block_barrier
#define __shfl_xor_sync(mask, value, distance) \
  with_bits_of<decltype(+value)>(sim::shuffle_xor(with_bits_of<uint32_t>(value), distance))
#define __uint_as_float with_bits_of<float>
#define __float_as_uint with_bits_of<unsigned>
#define __expf expf
#define __fdividef(dividend, divisor) (float{dividend} / (divisor))
#define rsqrtf(value) (1 / sqrtf(value))

// The order is that of `SOURCES` in src/ops/device/cuda/program.rs.
#include "common.cu"
#include "fp8.cu"
#include "norm.cu"
#include "rotary.cu"
#include "gate.cu"
#include "head.cu"
#include "lora.cu"
#include "dequantize.cu"
#include "adamw.cu"
#include "experts.cu"
#include "convolution.cu"
#include "recurrence.cu"
#include "expert_biases.cu"
#include "streams.cu"

}  // namespace
