// Device memory. It lies in the host's heap, behind pointers that fault if the host follows them.
#pragma once

#include <ATen/core/Tensor.h>

#include "streams.h"

namespace sim {

enum class Access { kRead, kWrite, kUpdate };

c10::Allocator* device_allocator();

// The bytes from a tensor's first element to its last.
Range extent_of(const at::Tensor& tensor);

// Queues an access to a device tensor on the current stream, and returns a CPU tensor over the same bytes. A race or
// a read of unwritten memory is fatal.
at::Tensor access(const at::Tensor& tensor, Access how, const std::string& operation);

// Copies a kernel's result into a new device tensor.
at::Tensor to_device(const at::Tensor& result, at::Device device, const std::string& operation);

}  // namespace sim
