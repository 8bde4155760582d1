// A caching allocator for CPU tensors, like the one that libtorch has for GPUs.
//
// malloc maps and unmaps every large tensor, and faulting in those pages costs as much as the arithmetic. If malloc
// is told to keep that memory, small objects pin the heap, which then grows from step to step. This allocator takes
// large tensors best-fit from segments of their own, and merges neighbouring free blocks.
#include <c10/core/CPUAllocator.h>
#include <malloc.h>
#include <sys/mman.h>

#include <atomic>
#include <map>
#include <mutex>
#include <set>

namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kLarge = 32 << 10;
constexpr size_t kHugePage = 2 << 20;
constexpr size_t kSegment = 64 << 20;

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

class Segments {
 public:
  char* take(size_t size) {
    const std::lock_guard lock(mutex_);
    if (by_size_.lower_bound({size, nullptr}) == by_size_.end() && !grow(size)) return nullptr;
    const auto [room, start] = *by_size_.lower_bound({size, nullptr});
    forget(start, room);
    if (room > size) remember(start + size, room - size);
    return start;
  }

  void give_back(char* start, size_t size) {
    const std::lock_guard lock(mutex_);
    const auto next = by_address_.find(start + size);
    if (next != by_address_.end() && !segments_.count(next->first)) {
      size += next->second;
      forget(next->first, next->second);
    }
    const auto after = by_address_.lower_bound(start);
    if (after != by_address_.begin() && !segments_.count(start)) {
      const auto [before, length] = *std::prev(after);
      if (before + length == start) {
        forget(before, length);
        start = before;
        size += length;
      }
    }
    remember(start, size);
  }

  void trim() {
    const std::lock_guard lock(mutex_);
    unmap_unused();
  }

 private:
  bool grow(size_t size) {
    unmap_unused();
    size = round_up(std::max(size, kSegment), kHugePage);
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return false;
    madvise(start, size, MADV_HUGEPAGE);
    segments_[static_cast<char*>(start)] = size;
    remember(static_cast<char*>(start), size);
    return true;
  }

  void unmap_unused() {
    for (auto segment = segments_.begin(); segment != segments_.end();) {
      const auto [start, size] = *segment;
      if (!by_size_.count({size, start})) {
        ++segment;
        continue;
      }
      forget(start, size);
      munmap(start, size);
      segment = segments_.erase(segment);
    }
  }

  void remember(char* start, size_t size) {
    by_address_[start] = size;
    by_size_.emplace(size, start);
  }

  void forget(char* start, size_t size) {
    by_address_.erase(start);
    by_size_.erase({size, start});
  }

  std::mutex mutex_;
  std::map<char*, size_t> segments_;
  // These two index the same free blocks: by address for merging, and by size for the best fit.
  std::map<char*, size_t> by_address_;
  std::set<std::pair<size_t, char*>> by_size_;
};

class CachingAllocator final : public c10::Allocator {
 public:
  // libtorch has one CPU allocator for the process. It is never destroyed, since tensors may outlive main.
  static CachingAllocator& get() {
    static auto* allocator = new CachingAllocator;
    return *allocator;
  }

  // A block begins with its size, in a header that keeps the data aligned.
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, nullptr, release, c10::Device(c10::kCPU)};
    const size_t size = round_up(bytes, kAlignment) + kAlignment;
    char* block = size < kLarge ? static_cast<char*>(aligned_alloc(kAlignment, size)) : segments.take(size);
    TORCH_CHECK_WITH(OutOfMemoryError, block, "out of memory: could not get ", bytes, " more bytes");
    *reinterpret_cast<size_t*>(block) = size;
    const size_t now = live += size;
    for (size_t most = peak; most < now && !peak.compare_exchange_weak(most, now);) {
    }
    return {block + kAlignment, block + kAlignment, release, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  Segments segments;
  std::atomic<size_t> live{0};
  std::atomic<size_t> peak{0};

 private:
  static void release(void* data) {
    if (data == nullptr) return;
    char* block = static_cast<char*>(data) - kAlignment;
    const size_t size = *reinterpret_cast<size_t*>(block);
    get().live -= size;
    size < kLarge ? free(block) : get().segments.give_back(block, size);
  }
};

}  // namespace

extern "C" {

void zrl_allocator_install() {
  static std::once_flag once;
  std::call_once(once, [] { c10::SetCPUAllocator(&CachingAllocator::get(), /*priority=*/1); });
}

void zrl_allocator_trim() {
  CachingAllocator::get().segments.trim();
  malloc_trim(0);
}

size_t zrl_allocator_live() { return CachingAllocator::get().live; }

// Returns the peak of live bytes since the last call, and resets that peak.
size_t zrl_allocator_take_peak() {
  auto& allocator = CachingAllocator::get();
  return allocator.peak.exchange(allocator.live);
}

}  // extern "C"
