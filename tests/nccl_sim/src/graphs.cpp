// The runtime's calls for capturing and replaying graphs.
#include <utility>

#include "stream.h"

using namespace sim;

namespace {

Graph* graph_of(void* handle) { return static_cast<Graph*>(handle); }

thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

}  // namespace

struct CUuserObject_st {
  std::shared_ptr<void> data;
};

cudaError_t sim::check_unsafe_call() {
  if (capture_mode != cudaStreamCaptureModeGlobal) return cudaSuccess;
  for (Stream* stream : Stream::all()) {
    if (Graph* graph = stream->capture; graph && graph->global) {
      graph->spoiled = true;
      return cudaErrorStreamCaptureUnsupported;
    }
  }
  return cudaSuccess;
}

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(capture_mode, *mode);
  return cudaSuccess;
}

// This is the driver's name for the same call.
int cuThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return cudaThreadExchangeStreamCaptureMode(mode);
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* data, cudaHostFn_t destroy,
                                 unsigned, unsigned) {
  *object = new CUuserObject_st{std::shared_ptr<void>(data, destroy)};
  return cudaSuccess;
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned) {
  delete object;
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned count,
                                      unsigned flags) {
  graph_of(graph)->objects.push_back(object->data);
  return flags & cudaGraphUserObjectMove ? cudaUserObjectRelease(object, count) : cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  static std::atomic<unsigned long long> captures = 0;
  Stream::of(stream).capture =
      new Graph{.id = ++captures, .global = mode == cudaStreamCaptureModeGlobal};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* handle) {
  Graph* graph = Stream::of(stream).capture;
  for (Stream* joined : Stream::all())
    if (joined->capture == graph) joined->capture = nullptr;
  if (!graph) return cudaErrorIllegalState;
  *handle = graph->spoiled ? nullptr : reinterpret_cast<cudaGraph_t>(graph);
  return graph->spoiled ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status =
      Stream::of(stream).capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* handle,
                                     const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t* dependencies) {
  Graph* graph = Stream::of(stream).capture;
  if (id && graph) *id = graph->id;
  if (handle) *handle = reinterpret_cast<cudaGraph_t>(graph);
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  *count = graph_of(graph)->tasks.size();
  return nodes ? cudaErrorNotSupported : cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* copy, cudaGraph_t graph,
                                          unsigned long long) {
  *copy = reinterpret_cast<cudaGraphExec_t>(new Graph(*graph_of(graph)));
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  Stream::of(stream).launch([tasks = graph_of(graph)->tasks] {
    for (const Task& task : tasks) task();
  });
  return fault;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph_of(graph);
  return cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  delete graph_of(graph);
  return cudaSuccess;
}

}  // extern "C"
