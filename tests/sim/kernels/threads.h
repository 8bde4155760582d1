// The threads of a custom kernel. Each is a fiber, which runs until it ends or reaches a barrier or a shuffle.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace sim {

struct Dim3 {
  unsigned x = 0, y = 0;
};

// CUDA's built-in variables for the thread that is running.
struct ThreadPlace {
  Dim3 grid, block, block_index, thread_index;
};
extern __attribute__((visibility("hidden"))) ThreadPlace place;

// Runs `thread` for every thread of the grid. It is fatal if only some of them reach a barrier or a shuffle.
void run_grid(const std::string& kernel, Dim3 grid, unsigned threads, const std::function<void()>& thread);

void block_barrier();

// Returns the value of the lane whose number is this one's XOR `distance`.
uint32_t shuffle_xor(uint32_t value, int distance);

}  // namespace sim
