// What the device says that it is, and its errors. Only its architecture, name and memory differ from an H100's.
#include <dlfcn.h>

#include <cstring>

#include "mock.h"

namespace {

constexpr int CUDA_13 = 13000;
thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

const char* setting(const char* name, const char* otherwise) {
  const char* value = getenv(name);
  return value ? value : otherwise;
}

int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return architecture() / 10;
    case cudaDevAttrComputeCapabilityMinor: return architecture() % 10;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxBlockDimX: return 1024;
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY: return 65535;
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxRegistersPerBlock: return 65536;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return shared_memory();
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return shared_memory() + 1024;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    default: return 0;
  }
}

}  // namespace

bool is_dry() {
  static const bool dry = atoi(setting("MOCK_DRY", "0"));
  return dry;
}

int architecture() {
  static const int sm = atoi(setting("MOCK_SM", "90"));
  return sm;
}

size_t total_memory() { return static_cast<size_t>(atol(setting("MOCK_MIB", "81079"))) << 20; }

// The most that one block may ask for.
size_t shared_memory() {
  switch (architecture()) {
    case 80: return 163 << 10;
    case 90: return 227 << 10;
    case 100: return 227 << 10;
    default: return 99 << 10;
  }
}

cudaError_t fail(cudaError_t error) { return last_error = error; }

// The runtime

EXPORT cudaError_t cudaGetDeviceCount(int* devices) { return answer(devices, atoi(setting("MOCK_GPUS", "1"))); }
EXPORT cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
EXPORT cudaError_t cudaSetDevice(int device) { return answer(&current_device, device); }
EXPORT cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDA_13); }
EXPORT cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDA_13); }
EXPORT cudaError_t cudaDeviceGetAttribute(int* value, int which) { return answer(value, attribute(which)); }
EXPORT cudaError_t cudaDeviceCanAccessPeer(int* can) { return answer(can, 0); }

EXPORT cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device) {
  *device = {};
  strncpy(device->name, setting("MOCK_NAME", "Mock NVIDIA H100 80GB HBM3"), sizeof device->name - 1);
  device->totalGlobalMem = total_memory();
  device->major = attribute(cudaDevAttrComputeCapabilityMajor);
  device->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  device->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  device->warpSize = attribute(cudaDevAttrWarpSize);
  device->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  device->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  device->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  device->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  device->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  device->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  device->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  device->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  device->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  device->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  for (int axis = 0; axis < 3; axis++) {
    device->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    device->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

EXPORT cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                                    cudaDriverEntryPointQueryResult* found) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (found) *found = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

EXPORT cudaError_t cudaPeekAtLastError() { return last_error; }

EXPORT cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

EXPORT const char* cudaGetErrorName() { return "cudaErrorMock"; }

EXPORT const char* cudaGetErrorString(int error) {
  switch (error) {
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureImplicit: return "operation would make the legacy stream depend on a capturing stream";
    default: return "mock error";
  }
}

// The driver, which Triton and Inductor call. Its attributes have the runtime's numbers.

CUresult cuDeviceGet(CUdevice* device, int index) { return to_driver(answer(device, index)); }
CUresult cuDeviceGetCount(int* devices) { return to_driver(cudaGetDeviceCount(devices)); }
CUresult cuDriverGetVersion(int* version) { return to_driver(cudaDriverGetVersion(version)); }
CUresult cuCtxGetDevice(CUdevice* device) { return to_driver(cudaGetDevice(device)); }
CUresult cuCtxGetCurrent(CUcontext* context) { return to_driver(answer(context, reinterpret_cast<CUcontext>(8))); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return cuCtxGetCurrent(context); }

CUresult cuGetErrorString(CUresult error, const char** text) {
  return to_driver(answer(text, cudaGetErrorString(error)));
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return to_driver(cudaDeviceGetAttribute(value, which));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

// NVRTC, which compiles some of PyTorch's kernels on first use, asks for the driver's cache and can do without it.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

// NVML, which PyTorch counts devices with, and which its allocator asks on running out of memory

EXPORT int nvmlDeviceGetCount_v2(int* devices) { return cudaGetDeviceCount(devices); }
EXPORT int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* processes) { return answer(processes, 0); }
