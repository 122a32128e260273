// Launching a kernel: its grid and shared memory are checked, it is counted, and nothing runs.
#include <deque>
#include <string>

#include "mock.h"

namespace {

std::atomic<long> counters[COUNTERS];

// A kernel that was loaded through the driver, as Triton's and Inductor's are. Each binary is loaded once.
struct Binary {
  explicit Binary(const char* name) : name(name) {}
  std::string name;
  std::atomic<long> launches{0};
};
std::mutex binaries_mutex;
std::deque<Binary>& binaries = *new std::deque<Binary>;

// What `kernel<<<grid, block, shared, stream>>>` sets aside for the launch that follows.
thread_local cudaLaunchConfig_t pushed;

cudaError_t launch(dim3 grid, size_t shared, cudaStream_t stream) {
  if (shared > shared_memory()) return fail(cudaErrorInvalidValue);
  const bool empty = !grid.x || !grid.y || !grid.z;
  if (empty || grid.x > 2147483647u || grid.y > 65535 || grid.z > 65535) return fail(cudaErrorInvalidConfiguration);
  count(KERNELS);
  if (any_capture() && !is_capturing(stream)) count(STRAYS);
  return cudaSuccess;
}

CUresult launch_binary(CUfunction function, dim3 grid, size_t shared, CUstream stream) {
  reinterpret_cast<Binary*>(function)->launches++;
  return to_driver(launch(grid, shared, stream));
}

}  // namespace

void count(Counter counter) { counters[counter]++; }

// For mockgpu.counters

EXPORT long mock_count(Counter counter) { return counters[counter]; }
EXPORT void mock_library_call() { count(LIBRARY_CALLS); }

// The name and the launches of the binary that was loaded `index`th; null after the last.
EXPORT const char* mock_binary(size_t index, long* launches) {
  Lock lock(binaries_mutex);
  if (index >= binaries.size()) return nullptr;
  *launches = binaries[index].launches;
  return binaries[index].name.c_str();
}

// PyTorch's own kernels, through the runtime

EXPORT void** __cudaRegisterFatBinary() {
  static void* handle;
  return &handle;
}

EXPORT cudaError_t __cudaGetKernel(const void** kernel, const void* function) { return answer(kernel, function); }

EXPORT cudaError_t __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed = {grid, block, shared, stream, nullptr, 0};
  return cudaSuccess;
}

EXPORT cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  *grid = pushed.gridDim;
  *block = pushed.blockDim;
  *shared = pushed.dynamicSmemBytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

EXPORT cudaError_t __cudaLaunchKernel(void*, dim3 grid, dim3, void**, size_t shared, cudaStream_t stream) {
  return launch(grid, shared, stream);
}

EXPORT cudaError_t cudaLaunchKernel(void*, dim3 grid, dim3, void**, size_t shared, cudaStream_t stream) {
  return launch(grid, shared, stream);
}

EXPORT cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config) {
  return launch(config->gridDim, config->dynamicSmemBytes, config->stream);
}

EXPORT cudaError_t cudaFuncSetAttribute(void*, cudaFuncAttribute which, int value) {
  const bool too_much = which == cudaFuncAttributeMaxDynamicSharedMemorySize && value > int(shared_memory());
  return too_much ? fail(cudaErrorInvalidValue) : cudaSuccess;
}

EXPORT cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  // PyTorch ships no binaries for sm_89, which runs those for sm_86.
  attributes->ptxVersion = attributes->binaryVersion = architecture() == 89 ? 86 : architecture();
  return cudaSuccess;
}

EXPORT cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return answer(blocks, 2); }

// Triton's and Inductor's, through the driver

CUresult cuModuleLoad(CUmodule* module, const char*) { return to_driver(make_handle(module)); }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return to_driver(make_handle(module)); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  Lock lock(binaries_mutex);
  *function = reinterpret_cast<CUfunction>(&binaries.emplace_back(name));
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = 0;
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = 1024;
  if (which == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = 32;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned, unsigned, unsigned,
                        unsigned shared, CUstream stream, void**, void**) {
  return launch_binary(function, dim3(x, y, z), shared, stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void**, void**) {
  const dim3 grid(config->gridDimX, config->gridDimY, config->gridDimZ);
  return launch_binary(function, grid, config->sharedMemBytes, config->hStream);
}
