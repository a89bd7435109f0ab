// A CUDA stream: a queue of tasks that a host thread runs in order.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

namespace sim {

using Task = std::function<void()>;
class Stream;

// Captured tasks in the order of their launches, which is one valid order to replay them in.
struct Graph {
  unsigned long long id;
  std::vector<Task> tasks;
  std::vector<std::shared_ptr<void>> objects;  // These live until the last copy is destroyed.
  bool global = false;                         // Other threads' unsafe calls spoil the capture.
  bool spoiled = false;
};

// CUDA refuses a call such as an event's query during a capture, and spoils that capture, unless
// the calling thread has left the global capture mode.
cudaError_t check_unsafe_call();

// A place in a stream, as an event records it.
struct Mark {
  Stream* stream = nullptr;
  uint64_t position = 0;
  Graph* capture = nullptr;

  bool reached() const;
  void await() const;
};

// Set by a failed kernel. As on a GPU it is permanent, and no later task runs.
extern std::atomic<cudaError_t> fault;

class Stream {
 public:
  Stream(int device, int priority);
  static Stream& of(cudaStream_t handle);
  static std::vector<Stream*> all();

  void launch(
      Task task);  // Blocks while the queue is full, which bounds how far the CPU runs ahead.
  void wait_for(Mark mark);
  Mark mark();
  cudaError_t synchronize();

  const int device, priority;
  std::atomic<Graph*> capture = nullptr;

 private:
  friend Mark;
  void push(Task task);
  void serve();

  std::mutex mutex_;
  std::condition_variable pushed_, advanced_;
  std::deque<Task> queue_;
  uint64_t issued_ = 0, finished_ = 0;
};

cudaError_t synchronize_device(int device);

}  // namespace sim
