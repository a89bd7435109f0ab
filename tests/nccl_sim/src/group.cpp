// Turns NCCL calls into tasks of a stream: one task for a group's calls on one communicator.
#include <algorithm>
#include <cstring>
#include <utility>

#include "comm.h"

using namespace sim;

namespace {

thread_local int depth = 0;
thread_local std::vector<Call> calls;
thread_local std::vector<Task> endings;

// NCCL connects on first use, which blocks the calling thread until the peers make their calls.
bool connect(ncclComm* comm, bool collective, const std::vector<Transfer>& messages) {
  const char* lazily = getenv("NCCL_RUNTIME_CONNECT");
  std::vector<int> peers;
  if (collective && !std::exchange(comm->connected, true) && !(lazily && !strcmp(lazily, "0")))
    for (int peer = 0; peer < comm->size; ++peer) peers.push_back(peer);
  for (const Transfer& message : messages)
    if (comm->connected_peers.emplace(message.peer, message.sending).second)
      peers.push_back(message.peer);

  char greeting = 0;
  std::vector<Transfer> transfers;
  for (int peer : peers)
    for (bool sending : {true, false}) transfers.push_back({peer, sending, &greeting, 1});
  return transfers.empty() || comm->setup.move(transfers);
}

ncclResult_t launch(ncclComm* comm, Stream& stream, std::vector<Task> collectives,
                    std::vector<Transfer> messages) {
  if (!connect(comm, !collectives.empty(), messages)) return ncclInternalError;
  stream.wait_for(comm->last);
  stream.launch([=, token = comm->token] {
    for (const Task& collective : collectives) collective();
    if (!messages.empty()) comm->messages.move(messages);
  });
  if (!stream.capture) comm->last = stream.mark();
  return fault == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t flush() {
  ncclResult_t result = ncclSuccess;
  while (!calls.empty()) {
    ncclComm* comm = calls.front().comm;
    cudaStream_t stream = calls.front().stream;
    std::vector<Task> collectives;
    std::vector<Transfer> messages;
    std::erase_if(calls, [&](const Call& call) {
      if (call.comm != comm || call.stream != stream) return false;
      call.collective ? collectives.push_back(call.collective) : messages.push_back(call.message);
      return true;
    });
    result = std::max(result, launch(comm, Stream::of(stream), collectives, messages));
  }
  for (const Task& ending : std::exchange(endings, {})) ending();
  return result;
}

}  // namespace

ncclResult_t sim::submit(Call call) {
  if (!call.comm || call.message.peer < 0 || call.message.peer >= call.comm->size)
    return ncclInvalidArgument;
  calls.push_back(std::move(call));
  return depth ? ncclSuccess : flush();
}

ncclResult_t sim::after_group(Task task) {
  endings.push_back(std::move(task));
  return depth ? ncclSuccess : flush();
}

extern "C" {

ncclResult_t ncclGroupStart() {
  ++depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (depth == 0) return ncclInvalidUsage;
  return --depth ? ncclSuccess : flush();
}

}  // extern "C"
