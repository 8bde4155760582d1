// The launch of zrl's own kernels, which kernels.cc compiles for the host.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace sim {

// A matrix argument of a kernel, in bytes.
struct Operand {
  void* data;
  int64_t rows, row_bytes, stride_bytes, element_bytes;
  bool reads, writes;
};

// Checks and counts an operand, and returns the address at which the host finds it.
using BindOperand = std::function<void*(const Operand&)>;

// Unpacks the arguments of `cuLaunchKernel`, and returns the work of one thread.
using BindKernel = std::function<std::function<void()>(void** arguments, const BindOperand&)>;

bool register_kernel(const char* name, unsigned max_threads, BindKernel bind);

// Counts a store into an operand that the kernel does not read. Such a kernel may write a few rows of a large matrix.
void count_store(int64_t bytes);

[[noreturn]] void out_of_bounds(const char* function, int64_t row, int64_t column);

}  // namespace sim
