// NCCL's calls that move data. As in NCCL, nothing compares one rank's arguments with another's.
#include "comm.h"
#include "reduce.h"

using namespace sim;

namespace {

constexpr int kEveryRank = -1, kNoRank = -2;

// Blocks that go to or come from one rank or all, at `stride` bytes from rank to rank.
struct Side {
  int ranks;
  const void* data;
  size_t stride;
};

bool exchange(ncclComm* comm, size_t bytes, Side out, Side in) {
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < comm->size; ++peer)
    for (auto [side, sending] : {std::pair(out, true), std::pair(in, false)})
      if (side.ranks == kEveryRank || side.ranks == peer)
        transfers.push_back({peer, sending, (char*)side.data + peer * side.stride, bytes});
  return comm->collectives.move(transfers);
}

ncclResult_t copying(ncclComm* comm, cudaStream_t stream, size_t bytes, Side out, Side in) {
  return bytes ? submit({comm, stream, [=] { exchange(comm, bytes, out, in); }}) : ncclSuccess;
}

ncclResult_t reducing(ncclComm* comm, cudaStream_t stream, size_t count, ncclDataType_t type,
                      ncclRedOp_t op, Side out, void* result) {
  size_t bytes = count * width(type);
  Task task = [=] {
    std::vector<char> blocks(bytes * comm->size);
    if (exchange(comm, bytes, out, {result ? kEveryRank : kNoRank, blocks.data(), bytes}) && result)
      reduce(result, blocks.data(), comm->size, count, type, op);
  };
  return bytes ? submit({comm, stream, task}) : ncclSuccess;
}

}  // namespace

extern "C" {

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return reducing(comm, stream, count, type, op, {kEveryRank, in, 0}, out);
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return reducing(comm, stream, count, type, op, {root, in, 0}, comm->rank == root ? out : nullptr);
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return reducing(comm, stream, count, type, op, {kEveryRank, in, count * width(type)}, out);
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return copying(comm, stream, count * width(type),
                 {comm->rank == root ? kEveryRank : kNoRank, in, 0}, {root, out, 0});
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * width(type);
  return copying(comm, stream, bytes, {kEveryRank, in, 0}, {kEveryRank, out, bytes});
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * width(type);
  return copying(comm, stream, bytes, {kEveryRank, in, bytes}, {kEveryRank, out, bytes});
}

ncclResult_t ncclGather(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * width(type);
  return copying(comm, stream, bytes, {root, in, 0},
                 {comm->rank == root ? kEveryRank : kNoRank, out, bytes});
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return submit(
      {comm, stream, nullptr, {peer, true, const_cast<void*>(data), count * width(type)}});
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit({comm, stream, nullptr, {peer, false, data, count * width(type)}});
}

}  // extern "C"
