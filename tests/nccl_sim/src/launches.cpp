// GPU code cannot run. kernels.cpp keeps torch from launching any, except the one that sleeps.
#include <cstdio>
#include <cstring>
#include <thread>
#include <unordered_map>

#include "stream.h"

using namespace sim;

namespace {

struct Configuration {
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
};

thread_local Configuration configuration;

auto& names() {
  static auto& table = *new std::unordered_map<const void*, const char*>;
  return table;
}

cudaError_t launch(const void* kernel, void** arguments, cudaStream_t stream) {
  auto entry = names().find(kernel);
  const char* name = entry == names().end() ? "?" : entry->second;
  if (strstr(name, "spin_kernel")) {  // torch.cuda._sleep(cycles), at 1 GHz
    std::chrono::nanoseconds duration(*static_cast<int64_t*>(arguments[0]));
    Stream::of(stream).launch([=] { std::this_thread::sleep_for(duration); });
  } else {
    fprintf(stderr, "nccl_sim: skipped a kernel, so its results are wrong: %.200s\n", name);
  }
  return fault;
}

}  // namespace

extern "C" {

void** __cudaRegisterFatBinary(void* binary) { return static_cast<void**>(binary); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) {
  names()[kernel] = name;
}
cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  configuration = {grid, block, shared, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                       cudaStream_t* stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *shared = configuration.shared;
  *stream = configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t,
                               cudaStream_t stream) {
  return launch(kernel, arguments, stream);
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t,
                             cudaStream_t stream) {
  return launch(kernel, arguments, stream);
}

}  // extern "C"
