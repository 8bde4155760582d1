// libtorch's CUDA part, which is loaded at run time so that one program starts with any build of libtorch.
#pragma once

#include "nccl.h"

// Makes an NCCL backend, or throws if libtorch's CUDA part could not be loaded.
c10::intrusive_ptr<c10d::Backend> make_nccl(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                            std::chrono::milliseconds timeout);
