// A mock of CUDA's runtime and driver, cuBLAS and NCCL. Device memory is host memory, and kernels do nothing.
//
// It is preloaded, so its functions take the place of NVIDIA's. Those of the runtime, cuBLAS and NCCL declare only the
// leading arguments that they use, which the C calling convention allows. Any that is not written here succeeds and
// does nothing: see `_stubs` in toolchain.py.
#pragma once

#include <cuda.h>
#include <driver_types.h>

#include <atomic>
#include <cstdlib>
#include <mutex>

#define EXPORT extern "C"

using Lock = std::lock_guard<std::mutex>;

// What Python reads through `mock_count`, in the order of the fields of mockgpu.counters.Counts.
enum Counter { KERNELS, LIBRARY_CALLS, REPLAYS, COPIES, COLLECTIVES, SYNCS, STRAYS, COUNTERS };
void count(Counter counter);

// device.cpp
bool is_dry();
size_t total_memory();
size_t shared_memory();
int architecture();
cudaError_t fail(cudaError_t error);

// memory.cpp
bool device_can_reach(const void* address);

// streams.cpp
bool is_capturing(cudaStream_t stream);
bool any_capture();
cudaError_t wait_for_device();

// A dry run moves no more than this in one copy or collective.
constexpr size_t DRY_LIMIT = 64 << 10;

// Something to stand for a stream, an event, a graph or a descriptor: distinct, and never read through.
template <typename Handle>
cudaError_t make_handle(Handle* handle) {
  static std::atomic<size_t> next{0x1000};
  *handle = reinterpret_cast<Handle>(next += 16);
  return cudaSuccess;
}

// Answer a query through its pointer.
template <typename Place, typename Value>
cudaError_t answer(Place* place, Value value) {
  *place = value;
  return cudaSuccess;
}

// The driver's codes have the runtime's numbers.
inline CUresult to_driver(cudaError_t error) { return static_cast<CUresult>(error); }
