// NCCL's process group, as Gloo on a stream of its own. Gloo's timeout stands for NCCL's watchdog.
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <list>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "../../src/torch/shim/nccl.h"
#include "memory.h"
#include "report.h"

namespace sim {
namespace {

using at::Tensor;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// As in libtorch, a collective's tensors are kept alive until it is waited for, or else until its group ends.
using Stash = std::shared_ptr<std::vector<Tensor>>;

class Work final : public c10d::Work {
 public:
  Work(c10::Stream stream, Stash stash) : device_(stream.device()), stash_(std::move(stash)) { done_.record(stream); }

  // The current stream waits, and the host does not.
  bool wait(std::chrono::milliseconds) override {
    done_.block(c10::impl::VirtualGuardImpl(at::kCUDA).getStream(device_));
    stash_->clear();
    return true;
  }

 private:
  at::Device device_;
  c10::Event done_{at::kCUDA};
  Stash stash_;
};

class ProcessGroup final : public c10d::Backend {
 public:
  ProcessGroup(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, std::chrono::milliseconds timeout)
      : Backend(rank, size), stream_(streams_.getStreamFromGlobalPool(streams_.getDevice(), true)) {
    auto options = c10d::ProcessGroupGloo::Options::create(timeout);
    options->devices.push_back(c10d::ProcessGroupGloo::createDeviceForHostname("127.0.0.1"));
    gloo_ = c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, size, options);
  }

  ~ProcessGroup() override { make_host_wait(clock_of(stream_.id()), "communicator"); }

  WorkPtr _allgather_base(Tensor& whole, Tensor& shard, const c10d::AllgatherOptions&) override {
    TORCH_CHECK(whole.numel() == shard.numel() * size_, "all_gather needs room for every rank's shard");
    return run("all_gather", whole, shard, [&](Tensor to, Tensor from) { return gloo_->_allgather_base(to, from); });
  }

  WorkPtr _reduce_scatter_base(Tensor& shard, Tensor& whole, const c10d::ReduceScatterOptions&) override {
    TORCH_CHECK(whole.numel() == shard.numel() * size_, "reduce_scatter needs a shard for every rank");
    return run("reduce_scatter", shard, whole,
               [&](Tensor to, Tensor from) { return gloo_->_reduce_scatter_base(to, from); });
  }

  WorkPtr allreduce(std::vector<Tensor>& tensors, const c10d::AllreduceOptions&) override {
    TORCH_CHECK(tensors.size() == 1, "all_reduce takes one tensor");
    return run("all_reduce", tensors[0], tensors[0], [&](Tensor values, Tensor) {
      std::vector<Tensor> list{std::move(values)};
      return gloo_->allreduce(list);
    });
  }

  // Destroying a communicator is collective, so a rank that does it alone hangs here as it would on a real machine.
  void shutdown() override {
    publish("communicator", "shutting down");
    gloo_->barrier()->wait();
    publish("communicator", "shut down");
  }

  void abort() override { publish("communicator", "aborted"); }

 private:
  template <class Collective>
  WorkPtr run(const std::string& name, const Tensor& output, const Tensor& input, Collective&& collective) {
    TORCH_CHECK(output.is_contiguous() && input.is_contiguous(), name, " needs contiguous tensors");
    TORCH_CHECK(output.scalar_type() == input.scalar_type(), name, " needs tensors of one dtype");
    make_stream_wait(stream_.id(), clock_of(current_stream()));
    const auto stash = std::make_shared<std::vector<Tensor>>(std::vector{output, input});
    stashes_.remove_if([](const Stash& earlier) { return earlier->empty(); });
    stashes_.push_back(stash);

    const c10::StreamGuard guard(stream_);
    const Tensor source = access(input, Access::kRead, name);
    // Gloo works on copies, since after a failure its threads may outlive the device's memory.
    const Tensor target = access(output, Access::kWrite, name);
    const Tensor result = target.clone();
    collective(result, source.clone())->wait();
    target.copy_(result);
    trace("collective", name, std::max(input.nbytes(), output.nbytes()));
    return c10::make_intrusive<Work>(stream_, stash);
  }

  c10::impl::VirtualGuardImpl streams_{at::kCUDA};
  c10::Stream stream_;
  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::list<Stash> stashes_;
};

}  // namespace
}  // namespace sim

void zrl_new_nccl_group(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                        std::chrono::milliseconds timeout, c10::intrusive_ptr<c10d::Backend>& group) {
  group = c10::make_intrusive<sim::ProcessGroup>(store, rank, size, timeout);
}
