// What the contracts of zrl's Triton kernels share. A contract is a plain function with a kernel's parameters, which does
// the work of the whole grid. tests/python/test_triton_kernels.py checks the kernels' own source.
#pragma once

#include <c10/util/BFloat16.h>

#include <tuple>

#include "launch.h"
#include "report.h"

namespace sim {

using bf16 = c10::BFloat16;

// What a contract has of its launch.
struct Launch {
  Dim3 grid;
  const BindOperand& bind;
  // The constant in which the kernel's variants differ.
  int variant;

  template <class T>
  const T* read(T* data, int64_t count) const {
    return static_cast<T*>(bind({data, 1, count * kBytes<T>, count * kBytes<T>, kBytes<T>, true, false}));
  }

  template <class T>
  T* write(T* data, int64_t rows, int64_t columns) const {
    count_store(rows * columns * kBytes<T>);
    return static_cast<T*>(bind({data, rows, columns * kBytes<T>, columns * kBytes<T>, kBytes<T>, false, true}));
  }

  template <class T>
  static constexpr int64_t kBytes = sizeof(T);
};

inline int ceil_div(int dividend, int divisor) { return (dividend + divisor - 1) / divisor; }

template <class Value>
Value next_argument(void**& arguments) {
  return *static_cast<Value*>(*arguments++);
}

// Registers the kernel `family_suffix`, whose lines in the trace are of this `kind`.
template <class... Arguments>
bool add_contract(const std::string& kind, const std::string& family, const std::string& suffix,
                  void (*contract)(const Launch&, Arguments...), int variant = 0) {
  constexpr unsigned kMostThreads = 256;
  const auto run = [=](Dim3 grid, unsigned, void** arguments, const BindOperand& bind) {
    // Braces evaluate the arguments in order.
    std::apply(contract, std::tuple<Launch, Arguments...>{Launch{grid, bind, variant}, next_argument<Arguments>(arguments)...});
  };
  return register_kernel(family + '_' + suffix, {family, kind, kMostThreads, {sizeof(Arguments)...}, run});
}

}  // namespace sim
