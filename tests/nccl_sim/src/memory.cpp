// The runtime's calls for memory. Device memory is host memory, copied in stream order.
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <string>

#include "devices.h"
#include "stream.h"

using namespace sim;

namespace {

struct Region {
  size_t size;
  cudaMemoryType type;
  int device;
};

std::mutex mutex;
auto& regions = *new std::map<const char*, Region>;

cudaError_t remember(void* start, size_t size, cudaMemoryType type) {
  std::lock_guard lock(mutex);
  regions[static_cast<char*>(start)] = {size, type, current_device};
  return cudaSuccess;
}

size_t forget(void* start) {
  std::lock_guard lock(mutex);
  auto entry = regions.extract(static_cast<char*>(start));
  return entry ? entry.mapped().size : 0;
}

Region region_of(const void* pointer) {
  std::lock_guard lock(mutex);
  auto address = static_cast<const char*>(pointer);
  auto next = regions.upper_bound(address);
  if (next != regions.begin() && address < prev(next)->first + prev(next)->second.size)
    return prev(next)->second;
  return {0, cudaMemoryTypeUnregistered, -1};
}

cudaError_t allocate(void** start, size_t size, cudaMemoryType type) {
  open_context();
  *start = size ? mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                : nullptr;
  return *start == MAP_FAILED ? cudaErrorMemoryAllocation : remember(*start, size, type);
}

// Every computation is preceded by an allocation, so this is early enough and needs no Python hook.
void load_kernels() {
  static std::once_flag once;
  std::call_once(once, [] {
    if (dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD) && !dlopen("libkernels.so", RTLD_NOW)) {
      fprintf(stderr, "nccl_sim: %s\n", dlerror());
      abort();
    }
  });
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** start, size_t size) {
  load_kernels();
  return allocate(start, size, cudaMemoryTypeDevice);
}
cudaError_t cudaHostAlloc(void** start, size_t size, unsigned) {
  return allocate(start, size, cudaMemoryTypeHost);
}
cudaError_t cudaHostRegister(void* start, size_t size, unsigned) {
  return remember(start, size, cudaMemoryTypeHost);
}
cudaError_t cudaHostUnregister(void* start) {
  forget(start);
  return cudaSuccess;
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = 16ull << 30;
  return cudaSuccess;
}
cudaError_t cudaFreeHost(void* start) { return cudaFree(start); }

// Waits for the whole device, so that it hangs behind a stuck collective.
cudaError_t cudaFree(void* start) {
  open_context();
  if (!start) return cudaSuccess;
  cudaError_t error = synchronize_device(current_device);
  munmap(start, forget(start));
  return error;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  Region region = region_of(pointer);
  *attributes = {region.type, region.device, const_cast<void*>(pointer),
                 const_cast<void*>(pointer)};
  return cudaSuccess;
}

// Pageable memory is read at the call, and the call waits until it is written.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t handle) {
  Stream& stream = Stream::of(handle);
  if (region_of(from).type == cudaMemoryTypeUnregistered)
    stream.launch([to, staged = std::string(static_cast<const char*>(from), size)] {
      memcpy(to, staged.data(), staged.size());
    });
  else
    stream.launch([=] { memmove(to, from, size); });
  return region_of(to).type == cudaMemoryTypeUnregistered ? stream.synchronize() : fault.load();
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return Stream::of(nullptr).synchronize();
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  Stream::of(stream).launch([=] { memset(to, value, size); });
  return fault;
}

cudaError_t cudaMemset(void* to, int value, size_t size) {
  return cudaMemsetAsync(to, value, size, nullptr);
}

}  // extern "C"
