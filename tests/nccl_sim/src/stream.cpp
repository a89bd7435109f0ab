// Each stream has a thread of its own, which starts with its first task.
#include "stream.h"

#include <pthread.h>
#include <signal.h>

#include <thread>

#include "devices.h"

namespace sim {
namespace {

constexpr uint64_t kQueueDepth = 1024;

// Never freed: streams outlive static destructors.
std::mutex registry_mutex;
auto& registry = *new std::vector<Stream*>;

}  // namespace

std::atomic<cudaError_t> fault = cudaSuccess;

bool Mark::reached() const {
  if (!stream) return true;
  std::lock_guard lock(stream->mutex_);
  return stream->finished_ >= position;
}

void Mark::await() const {
  if (!stream) return;
  std::unique_lock lock(stream->mutex_);
  stream->advanced_.wait(lock, [&] { return stream->finished_ >= position; });
}

Stream::Stream(int device, int priority) : device(device), priority(priority) {
  std::lock_guard lock(registry_mutex);
  registry.push_back(this);
}

Stream& Stream::of(cudaStream_t handle) {
  if (handle && handle != cudaStreamLegacy && handle != cudaStreamPerThread)
    return *reinterpret_cast<Stream*>(handle);
  static auto& defaults = *[] {
    auto streams = new std::vector<Stream*>;
    for (size_t i = 0; i < visible_gpus().size(); ++i) streams->push_back(new Stream(i, 0));
    return streams;
  }();
  return *defaults.at(current_device);
}

std::vector<Stream*> Stream::all() {
  std::lock_guard lock(registry_mutex);
  return registry;
}

void Stream::launch(Task task) {
  if (Graph* graph = capture) return graph->tasks.push_back(std::move(task));
  if (uint64_t issued = mark().position; issued > kQueueDepth)
    Mark{this, issued - kQueueDepth}.await();
  push(std::move(task));
}

void Stream::wait_for(Mark mark) {
  if (mark.capture)
    capture = mark.stream->capture.load();  // Waiting for a captured event joins the capture.
  else if (!capture && mark.stream != this && !mark.reached())
    push([mark] { mark.await(); });
}

Mark Stream::mark() {
  std::lock_guard lock(mutex_);
  return {this, issued_, capture};
}

cudaError_t Stream::synchronize() {
  if (capture) return cudaErrorStreamCaptureUnsupported;
  mark().await();
  return fault;
}

void Stream::push(Task task) {
  std::lock_guard lock(mutex_);
  if (issued_++ == 0) std::thread(&Stream::serve, this).detach();
  queue_.push_back(std::move(task));
  pushed_.notify_one();
}

void Stream::serve() {
  sigset_t signals;  // A GPU takes none of the process's signals.
  sigfillset(&signals);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  pthread_setname_np(pthread_self(), "sim_stream");
  std::unique_lock lock(mutex_);
  while (true) {
    pushed_.wait(lock, [&] { return !queue_.empty(); });
    Task task = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    if (fault == cudaSuccess) task();
    task = nullptr;
    lock.lock();
    ++finished_;
    advanced_.notify_all();
  }
}

cudaError_t synchronize_device(int device) {
  std::vector<Mark> marks;
  for (Stream* stream : Stream::all())
    if (stream->device == device) marks.push_back(stream->mark());
  for (const Mark& mark : marks) mark.await();
  return fault;
}

}  // namespace sim
