// NCCL's calls that create, inspect and end communicators.
#include "comm.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "devices.h"

using namespace sim;

namespace {

struct Identity {
  size_t host;
  int gpu;
  bool operator==(const Identity&) const = default;
};

std::atomic<const char*> last_error = "";

std::string setting(const char* name) { return getenv(name) ? getenv(name) : ""; }
std::string digest(const std::string& text) {
  return std::to_string(std::hash<std::string>()(text));
}

ncclResult_t join(ncclComm_t* result, const std::string& name, int rank, int size) {
  auto comm = new ncclComm(name, rank, size);
  Identity mine{std::hash<std::string>()(setting("NCCL_HOSTID")), visible_gpus().at(comm->device)};
  std::vector<Identity> all(size);
  comm->setup.all_gather(&mine, all.data(), sizeof mine);

  auto is_shared = [&](const Identity& identity) { return std::ranges::count(all, identity) > 1; };
  if (std::ranges::any_of(all, is_shared) && setting("NCCL_MULTI_RANK_GPU_ENABLE") != "1") {
    last_error =
        "Multiple Ranks are using the same GPU/Partition. "
        "Set NCCL_MULTI_RANK_GPU_ENABLE=1 to enable this configuration.";
    return ncclInvalidUsage;
  }
  // Only a network connection shows that its other end is gone.
  comm->collectives.on_peer_gone = comm->messages.on_peer_gone = [=](int peer) {
    if (all[peer].host == mine.host) return;
    last_error = "socketProgress: Connection closed by remote peer";
    comm->error = ncclRemoteError;
  };
  *result = comm;
  return ncclSuccess;
}

// Waits for the communicator's queued calls, and for the graphs that captured any to be destroyed.
void drain(ncclComm* comm) {
  while (comm->token.use_count() > 1) usleep(1000);
}

// Freeing memory waits for the device, so another communicator's stuck call blocks this.
void release(ncclComm* comm) {
  drain(comm);
  synchronize_device(comm->device);
  for (Mesh* mesh : {&comm->setup, &comm->collectives, &comm->messages}) mesh->close();
}

}  // namespace

ncclComm::ncclComm(const std::string& name, int rank, int size)
    : name(name),
      rank(rank),
      size(size),
      device(current_device),
      setup(name + "s", rank, size, aborted),
      collectives(name + "c", rank, size, aborted),
      messages(name + "m", rank, size, aborted) {}

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%08x%08x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return join(comm, id.internal, rank, size);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  return join(comm, id.internal, rank, size);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int size, int rank, int, ncclUniqueId* ids,
                                      ncclConfig_t*) {
  return join(comm, ids->internal, rank, size);
}

// A collective of the whole parent, including the ranks that are left out.
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* child,
                           ncclConfig_t*) {
  struct Choice {
    int color, key, rank;
    auto operator<=>(const Choice&) const = default;
  } mine{color, key, parent->rank};
  std::vector<Choice> all(parent->size);
  *child = nullptr;
  if (!parent->setup.all_gather(&mine, all.data(), sizeof mine)) return ncclInternalError;
  std::string name =
      digest(parent->name + " " + std::to_string(++parent->splits) + " " + std::to_string(color));
  if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
  std::erase_if(all, [&](const Choice& other) { return other.color != color; });
  int rank = std::ranges::count_if(all, [&](const Choice& other) { return other < mine; });
  return join(child, name, rank, all.size());
}

// Only the ranks that stay take part, so that a job can leave out one that is dead.
ncclResult_t ncclCommShrink(ncclComm_t parent, int* excluded, int count, ncclComm_t* child,
                            ncclConfig_t*, int flags) {
  std::set<int> leaving(excluded, excluded + count);
  if (leaving.empty() || leaving.contains(parent->rank)) return ncclInvalidArgument;
  if (flags & NCCL_SHRINK_ABORT) {
    parent->aborted = true;
    drain(parent);
    parent->aborted = false;
  }
  int rank = parent->rank - std::distance(leaving.begin(), leaving.lower_bound(parent->rank));
  return join(child, digest(parent->name + " shrunk"), rank, parent->size - leaving.size());
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return after_group([=] { drain(comm); });
}
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return comm ? after_group([=] { release(comm); }) : ncclSuccess;
}

// The calls under way end, and leave their outputs unfinished.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm) comm->aborted = true;
  return ncclCommDestroy(comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  *error = comm->error;
  return ncclSuccess;
}
ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}
const char* ncclGetLastError(ncclComm_t) { return last_error; }

ncclResult_t ncclCommRegister(ncclComm_t, void* buffer, size_t, void** handle) {
  *handle = buffer;
  return ncclSuccess;
}
ncclResult_t ncclCommDeregister(ncclComm_t, void*) { return ncclSuccess; }

}  // extern "C"
