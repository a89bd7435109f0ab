// The runtime's calls for streams, events and errors.
#include <unistd.h>

#include <cstdlib>

#include "devices.h"
#include "stream.h"

using namespace sim;
using Clock = std::chrono::steady_clock;

struct CUevent_st {
  bool timed;
  Mark mark;
  std::shared_ptr<Clock::time_point> time;
};

// On a GPU a query waits while another thread holds one of the driver's locks.
static void await_driver_lock() {
  const char* path = getenv("NCCL_SIM_BLOCK_QUERIES");
  while (path && access(path, F_OK) == 0) usleep(1000);
}

extern "C" {

cudaError_t cudaGetLastError() { return fault; }
cudaError_t cudaPeekAtLastError() { return fault; }
cudaError_t cudaDeviceSynchronize() { return synchronize_device(current_device); }
cudaError_t cudaDeviceGetStreamPriorityRange(int* low, int* high) {
  *low = 0;
  *high = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  open_context();
  *stream = reinterpret_cast<cudaStream_t>(new Stream(current_device, priority));
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return cudaStreamCreateWithPriority(stream, 0, 0);
}
cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return cudaStreamCreateWithPriority(stream, 0, 0);
}
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = Stream::of(stream).priority;
  return cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return Stream::of(stream).synchronize(); }
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return Stream::of(stream).mark().reached() ? fault.load() : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  Stream::of(stream).wait_for(event->mark);
  return fault;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  Stream::of(stream).launch([=] { function(data); });
  return fault;
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t function, void* data,
                                  unsigned) {
  Stream::of(stream).launch([=] { function(stream, cudaSuccess, data); });
  return fault;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{!(flags & cudaEventDisableTiming)};
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (event->timed) {
    event->time = std::make_shared<Clock::time_point>();
    Stream::of(stream).launch([time = event->time] { *time = Clock::now(); });
  }
  event->mark = Stream::of(stream).mark();
  return fault;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  await_driver_lock();
  if (event->mark.capture) return cudaErrorCapturedEvent;
  if (cudaError_t error = check_unsafe_call()) return error;
  return event->mark.reached() ? fault.load() : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (event->mark.capture) return cudaErrorCapturedEvent;
  Mark(event->mark).await();
  return fault;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  await_driver_lock();
  if (!start->time || !end->time) return cudaErrorInvalidResourceHandle;
  if (!start->mark.reached() || !end->mark.reached()) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return cudaSuccess;
}

}  // extern "C"
