// The order of device work. Every kernel really runs at once, so races are found from vector clocks and not from
// timing: two accesses race if no chain of stream order, event waits and host synchronisation orders them.
#pragma once

#include <array>
#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

namespace sim {

// Stream 0 is the default one. As in libtorch, a low-priority and a high-priority pool of 32 follow it.
constexpr int kStreamsInAPool = 32;
constexpr int kStreams = 1 + 2 * kStreamsInAPool;

// For each stream, how many of its operations are known to have finished.
using Clock = std::array<int64_t, kStreams>;

// Locks all of the simulator's state. Autograd runs CUDA work on threads of its own.
std::unique_lock<std::recursive_mutex> lock();

int& current_stream();

// What has finished by the time that work queued on `stream` now would start.
Clock clock_of(int stream);

// What the host knows to have finished.
Clock host_clock();

void make_stream_wait(int stream, const Clock& event);

// Blocks the host until `event`, and traces that as a `sync` line.
void make_host_wait(const Clock& event, const char* name);

void synchronize_device();

struct Range {
  uintptr_t start, end;

  bool overlaps(const Range& other) const { return start < other.end && other.start < end; }
  bool covers(const Range& other) const { return start <= other.start && other.end <= end; }
};

struct Use {
  Range range;
  bool writes;
  std::string operation;
  int stream;
  int64_t time;

  bool is_done_at(const Clock& clock) const { return clock[stream] >= time; }
};

// The accesses to one allocation that later work could still race with.
class Uses {
 public:
  // Queues an access on the current stream. A race is fatal.
  void add(Range range, bool writes, const std::string& operation);

  std::vector<Use> unfinished_at(const Clock& clock) const;

 private:
  std::vector<Use> uses_;
};

}  // namespace sim
