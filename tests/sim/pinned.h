// Page-locked host memory. From the start of an asynchronous copy until the host has waited for it, its pages are
// protected, so any access by the host faults, through a tensor or through a raw pointer.
#pragma once

#include <functional>

#include "streams.h"

namespace c10 {
struct Allocator;
}

namespace sim {

c10::Allocator* pinned_allocator();

bool is_pinned(const void* address);

// Runs `copy`, which reads or writes `range` on the current stream, and then protects the range.
void copy_with_pinned(Range range, bool writes, const std::function<void()>& copy);

// Gives the host back the pages of the copies that it has waited for.
void unlock_finished_copies();

}  // namespace sim
