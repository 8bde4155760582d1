// The launch of zrl's own kernels, which kernels.cc compiles for the host, or which have a contract (contract.h).
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "threads.h"

namespace sim {

// A matrix argument of a kernel, in bytes.
struct Operand {
  void* data;
  int64_t rows, row_bytes, stride_bytes, element_bytes;
  bool reads, writes;
};

// Checks and counts an operand, and returns the address at which the host finds it.
using BindOperand = std::function<void*(const Operand&)>;

struct Kernel {
  // The name without its variant and its dtype, as SIM_WRONG_KERNEL has it.
  std::string family;
  // The kind of its line in the trace.
  std::string kind;
  unsigned max_threads;
  std::vector<size_t> argument_bytes;
  // Unpacks the arguments of `cuLaunchKernel`, and does the work of the whole grid.
  std::function<void(Dim3 grid, unsigned threads, void** arguments, const BindOperand&)> run;
};

bool register_kernel(const std::string& name, Kernel kernel);

// Counts a store into an operand that the kernel does not read. Such a kernel may write a few rows of a large matrix.
void count_store(int64_t bytes);

[[noreturn]] void out_of_bounds(const char* function, int64_t row, int64_t column);

}  // namespace sim
