#include "threads.h"

#include <sys/mman.h>

#include "report.h"

// Saves the callee-saved registers on the current stack, stores its pointer in `*from`, and resumes the stack `to`.
// swapcontext would make a system call at every switch.
extern "C" __attribute__((visibility("hidden"))) void sim_switch_stacks(void** from, void* to);
asm(R"(
  .pushsection .text
sim_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");

namespace sim {

ThreadPlace place;

namespace {

constexpr unsigned kWarp = 32;
constexpr unsigned kMostThreads = 1024;
constexpr int kSavedRegisters = 6;
// The odd size keeps the stacks from competing for the same lines of the processor's cache.
constexpr size_t kStackBytes = (64 << 10) + 320;

enum class Stop { kShuffle, kBarrier, kEnd };

struct Scheduler {
  const std::function<void()>* thread;
  void* own_stack;
  void* stacks[kMostThreads];
  Stop last_stop;
  // A lane offers its next value while later lanes still read the last, so two sets take turns.
  uint32_t offered[2][kWarp];
  int turn;
} scheduler;

void stop_at(Stop stop) {
  scheduler.last_stop = stop;
  sim_switch_stacks(&scheduler.stacks[place.thread_index.x], scheduler.own_stack);
}

// A fiber outlives its thread, and runs the same thread of the next block.
[[noreturn]] void run_fiber() {
  for (;;) {
    (*scheduler.thread)();
    stop_at(Stop::kEnd);
  }
}

void make_fibers() {
  void* memory = mmap(nullptr, kMostThreads * kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) fatal("the host has no memory left for a kernel's threads");
  for (unsigned thread = 0; thread < kMostThreads; thread++) {
    // A function expects the stack to be aligned as it is after a call.
    void** top = reinterpret_cast<void**>(static_cast<char*>(memory) + (thread + 1) * kStackBytes) - 2;
    *top = reinterpret_cast<void*>(run_fiber);
    scheduler.stacks[thread] = top - kSavedRegisters;
  }
}

// Runs a warp through its shuffles, up to a barrier or its end.
Stop run_warp(const std::string& kernel, unsigned warp, bool is_reversed) {
  for (;; scheduler.turn ^= 1) {
    Stop stop = Stop::kEnd;
    for (unsigned lane = 0; lane < kWarp; lane++) {
      place.thread_index.x = warp * kWarp + (is_reversed ? kWarp - 1 - lane : lane);
      sim_switch_stacks(&scheduler.own_stack, scheduler.stacks[place.thread_index.x]);
      if (lane > 0 && scheduler.last_stop != stop) fatal(kernel + ": only part of a warp reaches a barrier or a shuffle");
      stop = scheduler.last_stop;
    }
    if (stop != Stop::kShuffle) return stop;
  }
}

// Each warp runs as far ahead of the others as it may, in either order, so a missing barrier gives a wrong result.
void run_block(const std::string& kernel, bool is_reversed) {
  const unsigned warps = place.block.x / kWarp;
  for (Stop stop = Stop::kBarrier; stop == Stop::kBarrier;) {
    for (unsigned warp = 0; warp < warps; warp++) {
      const Stop own = run_warp(kernel, is_reversed ? warps - 1 - warp : warp, is_reversed);
      if (warp > 0 && own != stop) fatal(kernel + ": only part of a block reaches a barrier");
      stop = own;
    }
  }
}

}  // namespace

void run_grid(const std::string& kernel, Dim3 grid, unsigned threads, const std::function<void()>& thread) {
  if (threads % kWarp != 0 || threads > kMostThreads) fatal(kernel + " needs a block of 1 to 32 whole warps");
  if (scheduler.stacks[0] == nullptr) make_fibers();
  scheduler.thread = &thread;
  place = {grid, {threads, 1}, {}, {}};
  for (unsigned y = 0; y < grid.y; y++) {
    for (unsigned x = 0; x < grid.x; x++) {
      place.block_index = {x, y};
      run_block(kernel, (x + y) % 2 == 1);
    }
  }
}

void block_barrier() { stop_at(Stop::kBarrier); }

uint32_t shuffle_xor(uint32_t value, int distance) {
  uint32_t* offered = scheduler.offered[scheduler.turn];
  const unsigned lane = place.thread_index.x % kWarp;
  offered[lane] = value;
  stop_at(Stop::kShuffle);
  return offered[(lane ^ distance) % kWarp];
}

}  // namespace sim
