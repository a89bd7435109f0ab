// Ranks connect over Unix sockets, and exchange messages that carry their length.
#include "mesh.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <map>

namespace sim {
namespace {

constexpr size_t kHeader = sizeof(uint64_t);  // The message's length.
constexpr int kPollMilliseconds = 20;

void require(bool ok, const char* what) {
  if (ok) return;
  fprintf(stderr, "nccl_sim: %s: %s\n", what, strerror(errno));
  abort();
}

// The address is abstract, so that a rank that is killed leaves no file behind.
struct Address : sockaddr_un {
  Address(const std::string& name, int rank) : sockaddr_un{AF_UNIX} {
    snprintf(sun_path + 1, sizeof sun_path - 1, "nccl_sim-%s-%d", name.c_str(), rank);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(this); }
};

bool frozen() {
  const char* path = getenv("NCCL_SIM_FREEZE");
  return path && access(path, F_OK) == 0;
}

// The transfers for one peer and direction, and the message that is under way.
struct Channel {
  std::deque<Transfer> transfers;
  std::string message;
  size_t sent = 0;
  bool stuck = false, peer_gone = false;

  // Each returns whether a transfer was finished.
  bool send_some(int socket) {
    const Transfer& transfer = transfers.front();
    if (message.empty()) {
      uint64_t length = transfer.bytes;
      message.append(reinterpret_cast<char*>(&length), kHeader)
          .append(static_cast<char*>(transfer.data), length);
    }
    while (sent < message.size()) {
      ssize_t count =
          send(socket, message.data() + sent, message.size() - sent, MSG_DONTWAIT | MSG_NOSIGNAL);
      if (count < 0) {
        peer_gone = errno != EAGAIN;
        return peer_gone;  // On a GPU, a write to a dead peer's buffer succeeds.
      }
      sent += count;
    }
    return true;
  }

  bool receive_some(int socket) {
    uint64_t length = 0;
    while (true) {
      if (message.size() >= kHeader) memcpy(&length, message.data(), kHeader);
      char piece[1 << 16];
      size_t missing = kHeader + length - message.size();
      if (missing == 0) break;
      ssize_t count = recv(socket, piece, std::min(missing, sizeof piece), MSG_DONTWAIT);
      if (count <= 0) {
        stuck = peer_gone = count == 0 || errno != EAGAIN;
        return false;
      }
      message.append(piece, count);
    }
    const Transfer& transfer = transfers.front();
    memcpy(transfer.data, message.data() + kHeader, std::min<size_t>(length, transfer.bytes));
    stuck = length < transfer.bytes;
    return !stuck;
  }

  void advance(int socket, bool sending) {
    while (!transfers.empty() && !stuck && (sending ? send_some(socket) : receive_some(socket))) {
      transfers.pop_front();
      message.clear();
      sent = 0;
    }
  }
};

}  // namespace

Mesh::Mesh(const std::string& name, int rank, int size, const std::atomic<bool>& aborted)
    : rank_(rank), aborted_(aborted), outgoing_(size) {
  Address mine(name, rank);
  int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  require(bind(listener, mine.get(), sizeof mine) == 0 && listen(listener, size) == 0, "listen");
  for (int peer = 0; peer < rank; ++peer) {
    outgoing_[peer] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    while (connect(outgoing_[peer], Address(name, peer).get(), sizeof mine) != 0) usleep(2000);
    send(outgoing_[peer], &rank, sizeof rank, MSG_NOSIGNAL);
  }
  for (int missing = size - rank - 1; missing > 0;) {
    int peer;
    int socket = TEMP_FAILURE_RETRY(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
    require(socket >= 0, "accept");
    if (TEMP_FAILURE_RETRY(recv(socket, &peer, sizeof peer, MSG_WAITALL)) > 0) {
      outgoing_.at(peer) = socket;
      --missing;
    }
  }
  ::close(listener);

  int loop[2];
  require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, loop) == 0, "socketpair");
  incoming_ = outgoing_;
  outgoing_[rank] = loop[0];
  incoming_[rank] = loop[1];
}

bool Mesh::move(const std::vector<Transfer>& transfers) {
  std::map<std::pair<bool, int>, Channel, std::greater<>>
      channels;  // Senders first, so that in-place calls work.
  for (const Transfer& transfer : transfers)
    channels[{transfer.sending, transfer.peer}].transfers.push_back(transfer);
  while (!aborted_) {
    if (frozen()) {
      poll(nullptr, 0, kPollMilliseconds);
      continue;
    }
    std::vector<pollfd> waits;
    bool finished = true;
    for (auto& [key, channel] : channels) {
      auto [sending, peer] = key;
      int socket = (sending ? outgoing_ : incoming_).at(peer);
      channel.advance(socket, sending);
      if (channel.peer_gone) on_peer_gone(peer);
      if (channel.transfers.empty()) continue;
      finished = false;
      if (!channel.stuck) waits.push_back({socket, static_cast<short>(sending ? POLLOUT : POLLIN)});
    }
    if (finished) return true;
    poll(waits.data(), waits.size(), kPollMilliseconds);
  }
  return false;
}

bool Mesh::all_gather(const void* mine, void* all, size_t bytes) {
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < std::ssize(outgoing_); ++peer) {
    transfers.push_back({peer, true, const_cast<void*>(mine), bytes});
    transfers.push_back({peer, false, static_cast<char*>(all) + peer * bytes, bytes});
  }
  return move(transfers);
}

void Mesh::close() {
  for (int socket : outgoing_) ::close(socket);
  ::close(incoming_[rank_]);
}

}  // namespace sim
