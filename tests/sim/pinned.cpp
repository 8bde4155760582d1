#include "pinned.h"

#include <c10/core/Allocator.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <map>
#include <set>

#include "report.h"

namespace sim {
namespace {

constexpr int kSuccess = 0;
constexpr int kInvalidValue = 1;
constexpr int kAlreadyRegistered = 712;
constexpr int kNotRegistered = 713;

const uintptr_t page = sysconf(_SC_PAGESIZE);

uintptr_t round_down(uintptr_t address) { return address / page * page; }
uintptr_t round_up(uintptr_t address) { return round_down(address + page - 1); }

struct Region {
  Range range;
  Uses uses;
};

// Both are keyed by a region's start.
auto& regions = *new std::map<uintptr_t, Region>;
auto& protected_regions = *new std::set<uintptr_t>;

Region* region_overlapping(Range range) {
  auto after = regions.lower_bound(range.end);
  if (after == regions.begin()) return nullptr;
  Region& region = std::prev(after)->second;
  return region.range.overlaps(range) ? &region : nullptr;
}

void set_protection(Range range, int protection) {
  if (range.start < range.end) mprotect(reinterpret_cast<void*>(range.start), range.end - range.start, protection);
}

void unprotect(const Region& region) {
  if (protected_regions.erase(region.range.start)) set_protection(region.range, PROT_READ | PROT_WRITE);
}

void protect(const Region& region) {
  unprotect(region);
  const auto copies = region.uses.unfinished_at(host_clock());
  // The host may read what a copy only reads, so the stricter protection is applied last.
  for (const bool writes : {false, true}) {
    for (const Use& copy : copies) {
      if (copy.writes != writes) continue;
      // A page that the copy covers only in part may hold other data, unless it is the region's last.
      const bool reaches_end = round_up(copy.range.end) == region.range.end;
      const Range pages{round_up(copy.range.start), reaches_end ? region.range.end : round_down(copy.range.end)};
      set_protection(pages, writes ? PROT_NONE : PROT_READ);
      protected_regions.insert(region.range.start);
    }
  }
}

void explain_fault(int, siginfo_t* fault, void*) {
  if (is_pinned(fault->si_addr)) fatal("the host touched pinned memory during a copy that it had not waited for");
  if (fault->si_code == SI_KERNEL) fatal("the host followed a device pointer, or another invalid one");
  // Any other fault is not the simulator's. Returning repeats it, with the default action.
  std::signal(SIGSEGV, SIG_DFL);
}

__attribute__((constructor)) void catch_faults() {
  struct sigaction action {};
  action.sa_sigaction = explain_fault;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);
}

class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, c10::Device(c10::kCPU)};
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    TORCH_CHECK(start != MAP_FAILED, "CUDA error: out of memory");
    std::memset(start, 0xff, bytes);
    const auto locked = lock();
    const auto address = reinterpret_cast<uintptr_t>(start);
    regions[address].range = {address, round_up(address + bytes)};
    return {start, start, release, c10::Device(c10::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

 private:
  // libtorch holds such memory back until its copies have finished, so freeing it early is no mistake.
  static void release(void* start) {
    const auto locked = lock();
    const auto region = regions.extract(reinterpret_cast<uintptr_t>(start));
    protected_regions.erase(region.key());
    munmap(start, region.mapped().range.end - region.key());
  }
};

}  // namespace

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

bool is_pinned(const void* address) {
  const auto locked = lock();
  const auto start = reinterpret_cast<uintptr_t>(address);
  return region_overlapping({start, start + 1}) != nullptr;
}

void copy_with_pinned(Range range, bool writes, const std::function<void()>& copy) {
  const auto locked = lock();
  Region* region = region_overlapping(range);
  if (!region->range.covers(range)) fatal("a copy's host memory is only partly pinned");
  region->uses.add(range, writes, "a copy");
  unprotect(*region);
  copy();
  protect(*region);
}

void unlock_finished_copies() {
  for (const uintptr_t start : std::set(protected_regions)) protect(regions.at(start));
}

extern "C" int cuMemHostRegister_v2(void* start, size_t bytes, unsigned) {
  const auto locked = lock();
  const auto address = reinterpret_cast<uintptr_t>(start);
  if (bytes == 0) return kInvalidValue;
  // The driver locks whole pages, and what it does with other data on them is not documented.
  if (address % page != 0 || bytes % page != 0) fatal("host memory is pinned in a range that is not whole pages");
  if (region_overlapping({address, address + bytes}) != nullptr) return kAlreadyRegistered;
  regions[address].range = {address, address + bytes};
  trace("pin", "register", bytes);
  return kSuccess;
}

extern "C" int cuMemHostUnregister(void* start) {
  const auto locked = lock();
  const auto region = regions.extract(reinterpret_cast<uintptr_t>(start));
  if (region.empty()) return kNotRegistered;
  if (!region.mapped().uses.unfinished_at(host_clock()).empty()) fatal("host memory is unpinned during a copy");
  return kSuccess;
}

extern "C" int cuCtxSynchronize() {
  synchronize_device();
  return kSuccess;
}

}  // namespace sim
