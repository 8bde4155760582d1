// The one function of the library that needs CUDA's headers. nccl.cpp defines it, and so does the simulated GPU.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

extern "C" void zrl_new_nccl_group(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                   std::chrono::milliseconds timeout, c10::intrusive_ptr<c10d::Backend>& group);
