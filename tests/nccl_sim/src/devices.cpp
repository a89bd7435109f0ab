// What the runtime, the driver, NVML and /dev say about the GPUs.
#include "devices.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <sstream>
#include <string>

namespace sim {
namespace {

std::atomic<pid_t> initialised_in = 0;
std::atomic<uint64_t> contexts = 0;  // A bit for each device.

int machine_gpus() {
  const char* count = getenv("NCCL_SIM_GPUS");
  return count ? atoi(count) : 4;
}

cudaUUID_t uuid_of(int gpu) {
  cudaUUID_t uuid;
  memset(uuid.bytes, 0x51, sizeof uuid.bytes);
  uuid.bytes[0] = gpu;
  const char* host = getenv("NCCL_HOSTID");
  if (host) uuid.bytes[1] = std::hash<std::string>()(host);
  return uuid;
}

std::string uuid_text(int gpu) {
  std::string text = "GPU";
  cudaUUID_t uuid = uuid_of(gpu);
  for (int i = 0; i < 16; ++i) {
    char digits[3];
    snprintf(digits, sizeof digits, "%02x", static_cast<unsigned char>(uuid.bytes[i]));
    text += (i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-" : "") + std::string(digits);
  }
  return text;
}

int gpu_named(const std::string& name) {
  for (int gpu = 0; gpu < machine_gpus(); ++gpu)
    if (name == std::to_string(gpu) || (name.size() > 4 && uuid_text(gpu).starts_with(name)))
      return gpu;
  return -1;
}

// CUDA cannot be used in a child that was forked after its first call.
cudaError_t check(int device) {
  if (visible_gpus().empty()) return cudaErrorNoDevice;
  if (initialised_in != getpid()) return cudaErrorInitializationError;
  return device >= 0 && device < std::ssize(visible_gpus()) ? cudaSuccess : cudaErrorInvalidDevice;
}

CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

thread_local int current_device = 0;

const std::vector<int>& visible_gpus() {
  static auto& gpus = *[] {
    initialised_in = getpid();
    auto found = new std::vector<int>;
    const char* names = getenv("CUDA_VISIBLE_DEVICES");
    for (int gpu = 0; !names && gpu < machine_gpus(); ++gpu) found->push_back(gpu);
    std::istringstream list(names ? names : "");
    for (std::string name; getline(list, name, ',') && gpu_named(name) >= 0;)
      found->push_back(gpu_named(name));
    return found;
  }();
  return gpus;
}

int bus_of(int gpu) { return 0x10 + gpu; }
void open_context() { contexts |= 1ull << current_device; }

}  // namespace sim

using namespace sim;

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  *count = visible_gpus().size();
  return check(0);
}
cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return check(0);
}
cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 1;
  return cudaSuccess;
}
cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int device) {
  *value = 0;
  return check(device);
}

cudaError_t cudaSetDevice(int device) {
  if (cudaError_t error = check(device)) return error;
  current_device = device;
  open_context();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (cudaError_t error = check(device)) return error;
  *properties = {};
  strcpy(properties->name, "Simulated GPU");
  properties->uuid = uuid_of(visible_gpus()[device]);
  properties->pciBusID = bus_of(visible_gpus()[device]);
  properties->major = 8;
  properties->totalGlobalMem = 16ull << 30;
  properties->multiProcessorCount = 108;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  for (int i = 0; i < 3; ++i) {
    properties->maxThreadsDim[i] = 1024;
    properties->maxGridSize[i] = 65535;
  }
  return cudaSuccess;
}

// The driver

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), name);
  if (!*function) *function = reinterpret_cast<void*>(unsupported);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuInit(unsigned) { return static_cast<CUresult>(check(0)); }
CUresult cuDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return CUDA_SUCCESS;
}
// Unlike the runtime's calls, this does not start CUDA.
CUresult cuDeviceGetCount(int* count) {
  if (initialised_in != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  *count = visible_gpus().size();
  return static_cast<CUresult>(check(0));
}
CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  *uuid = uuid_of(visible_gpus().at(device));
  return CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) {
  *value = 0;
  return CUDA_SUCCESS;
}
CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "not simulated";
  return CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&contexts);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = contexts >> device & 1;
  return CUDA_SUCCESS;
}

// NVML, which sees the whole machine. A handle is the index plus one.

int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlShutdown() { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = machine_gpus();
  return 0;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned gpu, intptr_t* handle) {
  *handle = gpu + 1;
  return 0;
}

int nvmlDeviceGetUUID(intptr_t handle, char* text, unsigned size) {
  snprintf(text, size, "%s", uuid_text(handle - 1).c_str());
  return 0;
}

// Programs look for the driver's device file before they ask NVML.
int stat64(const char* path, struct stat64* status) noexcept {
  return fstatat64(AT_FDCWD, strcmp(path, "/dev/nvidiactl") ? path : "/dev/null", status, 0);
}

}  // extern "C"
