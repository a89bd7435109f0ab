// A communicator, and the calls that a thread gathers between ncclGroupStart and ncclGroupEnd.
#pragma once

#include <nccl.h>

#include <set>

#include "mesh.h"
#include "stream.h"

struct ncclComm {
  ncclComm(const std::string& name, int rank, int size);

  const std::string name;
  const int rank, size, device;
  std::atomic<bool> aborted = false;
  std::atomic<ncclResult_t> error = ncclSuccess;
  sim::Mesh setup, collectives, messages;  // The calling thread uses the first, streams the others.

  int splits = 0;
  bool connected = false;
  std::set<std::pair<int, bool>> connected_peers;

  sim::Mark last;  // Calls run in order, whatever their streams.
  std::shared_ptr<int> token = std::make_shared<int>();  // Held by each queued or captured call.
};

namespace sim {

struct Call {
  ncclComm* comm;
  cudaStream_t stream;
  Task collective;  // Empty for a send or a receive.
  Transfer message;
};

// Each acts at once, or at the end of the open group.
ncclResult_t submit(Call call);
ncclResult_t after_group(Task task);

}  // namespace sim
