#include "memory.h"

#include <ATen/ops/empty_like.h>
#include <c10/core/AllocatorConfig.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstring>
#include <list>
#include <map>
#include <set>

#include "graph.h"
#include "report.h"
#include "settings.h"

namespace sim {

struct GraphPool {
  ~GraphPool();

  // The blocks that no tensor holds, by their size. Replays still write to them, so only a capture may take them.
  std::multimap<size_t, void*> unused;
};

namespace {

using c10::CachingAllocator::StatType;
using c10::CachingDeviceAllocator::DeviceStats;
using c10::CachingDeviceAllocator::format_size;

// No address with this bit is valid on x86-64.
constexpr uintptr_t kDeviceBit = uintptr_t{1} << 62;
// libtorch's caching allocator rounds and aligns every block to this.
constexpr size_t kGranule = 512;
// These bytes are NaN in every floating-point type, and -1 as an index.
constexpr int kPoison = 0xff;

// Freed blocks keep their addresses for later ones of their size, as in libtorch's cache, up to this many bytes in all.
constexpr size_t kMostCachedBytes = 32 << 20;

int64_t taken_beside = 0;

struct CapturedMemory {
  std::shared_ptr<GraphPool> pool;
  // The address and the earlier content of each range that the capture has written outside its pool.
  std::vector<std::pair<void*, std::string>> overwritten;
};
thread_local CapturedMemory captured;

void require_sound_device() { TORCH_CHECK(!is_poisoned(), "CUDA error: an illegal memory access was encountered"); }

void* host_address(const void* device_address) {
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(device_address) & ~kDeviceBit);
}

class RangeSet {
 public:
  void insert(Range range) {
    auto next = ends_.upper_bound(range.end);
    while (next != ends_.begin() && std::prev(next)->second >= range.start) {
      const auto [start, end] = *std::prev(next);
      range = {std::min(range.start, start), std::max(range.end, end)};
      ends_.erase(start);
    }
    ends_[range.start] = range.end;
  }

  bool covers(Range range) const {
    const auto next = ends_.upper_bound(range.start);
    return next != ends_.begin() && std::prev(next)->second >= range.end;
  }

 private:
  std::map<uintptr_t, uintptr_t> ends_;
};

struct Block {
  size_t bytes;
  int allocating_stream;
  // The streams that `record_stream` has named. The allocator waits for those before it reuses the block.
  std::set<int> recorded_streams;
  Uses uses;
  RangeSet written;
  std::weak_ptr<GraphPool> pool;
  // A replay computes each result in a block of its own first, which a GPU does not need.
  bool is_counted;
};

// The size and the host address of a block that has been freed.
using FreeBlock = std::pair<size_t, void*>;

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  static DeviceAllocator& get() {
    static auto* allocator = new DeviceAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t requested) override {
    const c10::Device device = c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice();
    claim_gpu(device.index());
    require_sound_device();
    if (requested == 0) return {nullptr, device};

    const auto locked = lock();
    const size_t bytes = (requested + kGranule - 1) / kGranule * kGranule;
    if (captured.pool) {
      const auto unused = captured.pool->unused.lower_bound(bytes);
      if (unused != captured.pool->unused.end()) {
        void* address = captured.pool->unused.extract(unused).mapped();
        return {address, address, release, device};
      }
    }
    if (!is_replaying()) {
      require_room(bytes, device.index());
      count(bytes);
    }
    void* host = take_host_memory(bytes);
    std::memset(host, kPoison, bytes);

    void* address = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(host) | kDeviceBit);
    Block& block = blocks_[address] = Block{bytes, current_stream(), {}, {}, {}, captured.pool, !is_replaying()};
    // The real allocator may hand out a block that kernels queued on this stream have yet to finish with.
    const auto start = reinterpret_cast<uintptr_t>(address);
    block.uses.add({start, start + bytes}, /*writes=*/true, "the block's previous owner");
    return {address, address, release, device};
  }

  Block& block_of(Range extent, const std::string& operation) {
    const auto next = blocks_.upper_bound(reinterpret_cast<const void*>(extent.start));
    if (next != blocks_.begin()) {
      auto& [start, block] = *std::prev(next);
      if (extent.end <= reinterpret_cast<uintptr_t>(start) + block.bytes) return block;
    }
    fatal(operation + (is_replaying() ? " is replayed on freed memory" : " reaches outside the device's allocations"));
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    const auto locked = lock();
    if (data.get() != nullptr) blocks_.at(data.get()).recorded_streams.insert(stream.id());
  }

  DeviceStats getDeviceStats(c10::DeviceIndex) override {
    const auto locked = lock();
    DeviceStats stats;
    const auto all = static_cast<size_t>(StatType::AGGREGATE);
    stats.allocated_bytes[all].current = stats.reserved_bytes[all].current = live_;
    stats.allocated_bytes[all].peak = stats.reserved_bytes[all].peak = peak_;
    return stats;
  }

  void resetPeakStats(c10::DeviceIndex) override {
    const auto locked = lock();
    peak_ = live_;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    claim_gpu(device);
    const auto locked = lock();
    return {free_bytes(), settings().memory_bytes};
  }

  bool initialized() override { return true; }
  // Freed blocks do not count as reserved, so there is nothing to give back.
  void emptyCache(c10::MempoolId_t) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void copy_data(void*, const void*, size_t) const override { fatal("copy-on-write storage is not simulated"); }

  void poison(const std::shared_ptr<GraphPool>& pool) {
    for (const auto& [address, block] : blocks_) {
      if (block.pool.lock() == pool) std::memset(host_address(address), kPoison, block.bytes);
    }
  }

  static void release(void* address) {
    const auto locked = lock();
    if (const auto pool = get().blocks_.at(address).pool.lock()) {
      pool->unused.emplace(get().blocks_.at(address).bytes, address);
      return;
    }
    const Block block = std::move(get().blocks_.extract(address).mapped());
    for (const Use& use : block.uses.unfinished_at(clock_of(block.allocating_stream))) {
      if (!block.recorded_streams.count(use.stream)) {
        fatal("race: a tensor is freed while " + use.operation + " on stream " + std::to_string(use.stream) +
              " may still use it");
      }
    }
    if (block.is_counted) get().count(-static_cast<int64_t>(block.bytes));
    get().give_back_host_memory(host_address(address), block.bytes);
  }

 private:
  void* take_host_memory(size_t bytes) {
    const auto cached = cached_.lower_bound({bytes, nullptr});
    if (cached != cached_.end() && cached->first.first == bytes) return take_cached(cached->first);
    void* host = std::aligned_alloc(kGranule, bytes);
    if (host == nullptr) fatal("the host has no memory left for the device's");
    return host;
  }

  void give_back_host_memory(void* host, size_t bytes) {
    if (bytes > kMostCachedBytes) return std::free(host);
    cached_bytes_ += bytes;
    cached_[{bytes, host}] = cached_by_age_.insert(cached_by_age_.end(), {bytes, host});
    // The oldest blocks make way, or sizes that never recur would fill the cache for good.
    while (cached_bytes_ > kMostCachedBytes) std::free(take_cached(cached_by_age_.front()));
  }

  void* take_cached(FreeBlock block) {
    cached_by_age_.erase(cached_.extract(block).mapped());
    cached_bytes_ -= block.first;
    return block.second;
  }

  size_t free_bytes() const {
    return std::max<int64_t>(0, settings().memory_bytes - settings().bytes_of_other_processes - taken_beside - live_);
  }

  // zrl reads its figures out of this message, so they are phrased as libtorch phrases them.
  void require_room(size_t bytes, int gpu) {
    if (++allocations_ == 1) {
      const bool expands = c10::CachingAllocator::AcceleratorAllocatorConfig::use_expandable_segments();
      publish("expandable_segments", expands ? "true" : "false");
    }
    publish("allocations", std::to_string(allocations_));
    const bool is_injected = gpu == settings().failing_gpu && allocations_ == settings().failing_allocation;
    TORCH_CHECK_WITH(OutOfMemoryError, !is_injected && bytes <= free_bytes(),
                     "CUDA out of memory. Tried to allocate ", format_size(bytes), ". GPU ", gpu,
                     " has a total capacity of ", format_size(settings().memory_bytes), " of which ",
                     format_size(free_bytes()), " is free. Of the allocated memory ", format_size(live_),
                     " is allocated by PyTorch.");
  }

  void count(int64_t change) {
    live_ += change;
    peak_ = std::max(peak_, live_);
  }

  std::map<const void*, Block> blocks_;
  std::list<FreeBlock> cached_by_age_;
  std::map<FreeBlock, std::list<FreeBlock>::iterator> cached_;
  size_t cached_bytes_ = 0;
  int64_t live_ = 0, peak_ = 0, allocations_ = 0;
};

at::Tensor host_view(const at::Tensor& tensor) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(),
                       c10::DataPtr(host_address(tensor.storage().data()), at::kCPU));
  auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                       c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return view;
}

// The gaps of a strided view need not have been written, so only its ends are checked. Poison shows the rest.
bool is_written(const Block& block, Range extent, bool is_dense) {
  if (is_dense) return block.written.covers(extent);
  return block.written.covers({extent.start, extent.start + 1}) && block.written.covers({extent.end - 1, extent.end});
}

}  // namespace

c10::Allocator* device_allocator() { return &DeviceAllocator::get(); }

Range extent_of(const at::Tensor& tensor) {
  int64_t last = 0;
  for (int64_t dim = 0; dim < tensor.dim(); dim++) last += (tensor.size(dim) - 1) * tensor.stride(dim);
  const auto start = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  return {start, start + (last + 1) * tensor.element_size()};
}

void* access(Range extent, bool is_dense, Access how, const std::string& operation) {
  const auto locked = lock();
  Block& block = DeviceAllocator::get().block_of(extent, operation);
  block.uses.add(extent, how != Access::kRead, operation);
  if (how != Access::kWrite && !is_written(block, extent, is_dense)) fatal(operation + " reads unwritten memory");
  if (how != Access::kRead) block.written.insert(extent);
  void* host = host_address(reinterpret_cast<void*>(extent.start));
  if (how != Access::kRead && captured.pool && block.pool.lock() != captured.pool) {
    captured.overwritten.emplace_back(host, std::string(static_cast<char*>(host), extent.end - extent.start));
  }
  return host;
}

at::Tensor access(const at::Tensor& tensor, Access how, const std::string& operation) {
  TORCH_CHECK(tensor.is_cuda(), "Expected all tensors to be on the same device, but ", operation,
              " got one on the CPU beside one on a GPU");
  require_sound_device();
  if (tensor.numel() > 0) access(extent_of(tensor), tensor.is_non_overlapping_and_dense(), how, operation);
  return host_view(tensor);
}

at::Tensor to_device(const at::Tensor& result, at::Device device, const std::string& operation) {
  if (!result.defined()) return result;
  at::Tensor copy = at::empty_like(result, result.options().device(device));
  access(copy, Access::kWrite, operation).copy_(result);
  return copy;
}

GraphPool::~GraphPool() {
  for (const auto& [bytes, address] : unused) DeviceAllocator::release(address);
}

std::shared_ptr<GraphPool> begin_captured_memory(std::shared_ptr<GraphPool> pool) {
  return captured.pool = pool ? pool : std::make_shared<GraphPool>();
}

void end_captured_memory() {
  const auto locked = lock();
  const auto [pool, overwritten] = std::exchange(captured, {});
  for (auto write = overwritten.rbegin(); write != overwritten.rend(); ++write) {
    std::memcpy(write->first, write->second.data(), write->second.size());
  }
  DeviceAllocator::get().poison(pool);
}

void take_memory_beside_the_allocator(int64_t bytes) {
  const auto locked = lock();
  taken_beside += bytes;
}

}  // namespace sim
