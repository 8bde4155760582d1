// NCCL's process group, as Gloo on a stream of its own. Gloo's timeout stands for NCCL's watchdog.
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <list>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "../../src/torch/shim/nccl.h"
#include "memory.h"
#include "report.h"
#include "settings.h"

namespace sim {
namespace {

using at::Tensor;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// libtorch's watchdog sets this key after an error, in the store beneath all prefixes.
constexpr char kErrorKey[] = "exception_dump";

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
      : Backend(rank, size), store_(store), stream_(streams_.getStreamFromGlobalPool(streams_.getDevice(), true)) {
    if (global_store()->check({kErrorKey})) fatal("NCCL's monitor has found an error's key in the store");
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

  // The trace counts the bytes that come from the other ranks.
  WorkPtr alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& received, std::vector<int64_t>& sent,
                        const c10d::AllToAllOptions&) override {
    TORCH_CHECK(output.dim() == 1 && input.dim() == 1, "the simulator's all_to_all takes flat tensors");
    TORCH_CHECK(received.at(rank_) == sent.at(rank_), "all_to_all must receive from itself what it sends there");
    const auto exchange = [&](Tensor to, Tensor from) { return gloo_->alltoall_base(to, from, received, sent); };
    return run("all_to_all", output, input, exchange, (output.numel() - received[rank_]) * output.element_size());
  }

  // Destroying a communicator is collective, so a rank that does it alone hangs here as it would on a real machine.
  void shutdown() override {
    publish("communicator", "shutting down");
    gloo_->barrier()->wait();
    publish("communicator", "shut down");
  }

  void abort() override { publish("communicator", "aborted"); }

 private:
  c10::intrusive_ptr<c10d::Store> global_store() const {
    return c10::static_intrusive_pointer_cast<c10d::PrefixStore>(store_)->getUnderlyingNonPrefixStore();
  }

  [[noreturn]] void fail(const std::string& cause) const {
    global_store()->set(kErrorKey, std::to_string(rank_));
    TORCH_CHECK(false, "NCCL error in: NCCLUtils.cpp:94, unhandled system error, NCCL version 2.28.9\n",
                "ncclSystemError: System call or external library call failed.\nLast error:\n", cause);
  }

  // NCCL makes its communicator in the first collective, and only then finds a fault or takes its buffers.
  void connect() {
    if (std::exchange(is_connected_, true)) return;
    const std::string gpu = text_setting("NCCL_HOSTID") + '/' + text_setting("SLURM_NODEID") + '/' +
                            text_setting("CUDA_VISIBLE_DEVICES") + '/' + std::to_string(stream_.device_index());
    store_->set("gpu/" + std::to_string(rank_), gpu);
    for (int peer = 0; peer < size_; peer++) {
      if (peer != rank_ && store_->get_to_str("gpu/" + std::to_string(peer)) == gpu) {
        fail(c10::str("Duplicate GPU detected : rank ", rank_, " and rank ", peer, " both on CUDA device 1b000"));
      }
    }
    if (!settings().nccl_error.empty()) fail(settings().nccl_error);
    take_memory_beside_the_allocator(settings().bytes_of_a_communicator);
  }

  template <class Collective>
  WorkPtr run(const std::string& name, const Tensor& output, const Tensor& input, Collective&& collective,
              std::optional<size_t> traced_bytes = std::nullopt) {
    TORCH_CHECK(output.is_contiguous() && input.is_contiguous(), name, " needs contiguous tensors");
    TORCH_CHECK(output.scalar_type() == input.scalar_type(), name, " needs tensors of one dtype");
    connect();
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
    trace("collective", name, traced_bytes.value_or(std::max(input.nbytes(), output.nbytes())));
    return c10::make_intrusive<Work>(stream_, stash);
  }

  c10::impl::VirtualGuardImpl streams_{at::kCUDA};
  c10::intrusive_ptr<c10d::Store> store_;
  c10::Stream stream_;
  bool is_connected_ = false;
  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::list<Stash> stashes_;
};

}  // namespace
}  // namespace sim

void zrl_new_nccl_group(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                        std::chrono::milliseconds timeout, c10::intrusive_ptr<c10d::Backend>& group) {
  group = c10::make_intrusive<sim::ProcessGroup>(store, rank, size, timeout);
}
