// c10d's store and collectives. Gloo and NCCL differ only in how the backend is made.
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "boundary.h"
#include "cuda.h"

using Store = c10::intrusive_ptr<c10d::Store>;
using Backend = c10::intrusive_ptr<c10d::Backend>;
using Work = c10::intrusive_ptr<c10d::Work>;
using std::chrono::milliseconds;

static Backend make_gloo(const Store& store, int rank, int size, const char* address, milliseconds timeout) {
  using Gloo = c10d::ProcessGroupGloo;
  // Gloo follows GLOO_SOCKET_IFNAME, or else the host's name, if `address` is empty.
  auto options = *address ? Gloo::Options::create(timeout) : Gloo::Options::create_default(timeout);
  if (*address) options->devices.push_back(Gloo::createDeviceForHostname(address));
  return c10::make_intrusive<Gloo>(store, rank, size, options);
}

extern "C" {

// Opens the store as its server, which takes over the socket `listener`, or as a client if `listener` is negative.
char* zrl_store_open(const char* host, uint16_t port, int listener, int64_t timeout_ms, Store** out) {
  return guarded([&] {
    c10d::TCPStoreOptions options;
    options.port = port;
    options.isServer = listener >= 0;
    options.waitWorkers = false;
    options.timeout = milliseconds(timeout_ms);
    if (options.isServer) options.masterListenFd = listener;
    *out = new Store(c10::make_intrusive<c10d::TCPStore>(host, options));
  });
}

char* zrl_store_set(Store* store, const char* key, const char* value) {
  return guarded([&] { (*store)->set(key, std::string(value)); });
}

// Reads a key without waiting for it. `value` is left unchanged if the key is not set.
char* zrl_store_get(Store* store, const char* key, char** value) {
  return guarded([&] {
    if ((*store)->check({key})) *value = strdup((*store)->get_to_str(key).c_str());
  });
}

char* zrl_store_remove(Store* store, const char* key, bool* was_set) {
  return guarded([&] { *was_set = (*store)->deleteKey(key); });
}

void zrl_store_free(Store* store) { delete store; }

char* zrl_group_new(Store* store, const char* prefix, int rank, int size, bool cuda, const char* address,
                    int64_t timeout_ms, Backend** out) {
  return guarded([&] {
    const Store own = c10::make_intrusive<c10d::PrefixStore>(prefix, *store);
    const milliseconds timeout(timeout_ms);
    *out = new Backend(cuda ? make_nccl(own, rank, size, timeout) : make_gloo(own, rank, size, address, timeout));
  });
}

void zrl_group_free(Backend* group, bool abort) {
  // An error is ignored, since the group is no longer needed and nobody could act on it.
  free(guarded([&] { abort ? (*group)->abort() : (*group)->shutdown(); }));
  delete group;
}

char* zrl_all_gather(Backend* group, at::Tensor* whole, at::Tensor* shard, Work** out) {
  return guarded([&] { *out = new Work((*group)->_allgather_base(*whole, *shard)); });
}

char* zrl_reduce_scatter(Backend* group, at::Tensor* shard, at::Tensor* whole, Work** out) {
  return guarded([&] { *out = new Work((*group)->_reduce_scatter_base(*shard, *whole)); });
}

char* zrl_all_reduce(Backend* group, at::Tensor* values, Work** out) {
  return guarded([&] {
    std::vector<at::Tensor> tensors{*values};
    *out = new Work((*group)->allreduce(tensors));
  });
}

// `sent` and `received` have the number of elements for each of the group's ranks.
char* zrl_all_to_all(Backend* group, at::Tensor* output, const int64_t* received, at::Tensor* input,
                     const int64_t* sent, Work** out) {
  return guarded([&] {
    const int ranks = (*group)->getSize();
    std::vector<int64_t> output_sizes(received, received + ranks), input_sizes(sent, sent + ranks);
    *out = new Work((*group)->alltoall_base(*output, *input, output_sizes, input_sizes));
  });
}

char* zrl_send(Backend* group, at::Tensor* values, int peer, Work** out) {
  return guarded([&] {
    std::vector<at::Tensor> tensors{*values};
    *out = new Work((*group)->send(tensors, peer, /*tag=*/0));
  });
}

char* zrl_receive(Backend* group, at::Tensor* values, int peer, Work** out) {
  return guarded([&] {
    std::vector<at::Tensor> tensors{*values};
    *out = new Work((*group)->recv(tensors, peer, /*tag=*/0));
  });
}

char* zrl_work_wait(Work* work) {
  return guarded([&] { (*work)->wait(); });
}

void zrl_work_free(Work* work) { delete work; }

}  // extern "C"
