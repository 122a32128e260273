// Device and pinned memory. Both are mapped and not reserved, so only the pages that are written take up any room.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <map>

#include "mock.h"

namespace {

// What a real context keeps for itself.
constexpr size_t CONTEXT_BYTES = 600 << 20;

class Allocations {
 public:
  cudaError_t allocate(void** address, size_t bytes) {
    bytes = bytes ? bytes : 1;
    *address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*address == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
    add(*address, bytes);
    return cudaSuccess;
  }

  cudaError_t release(void* address) {
    if (size_t bytes = remove(address)) munmap(address, bytes);
    return cudaSuccess;
  }

  void add(void* address, size_t bytes) {
    Lock lock(mutex_);
    sizes_[static_cast<char*>(address)] = bytes;
    used += bytes;
  }

  size_t remove(void* address) {
    Lock lock(mutex_);
    auto entry = sizes_.extract(static_cast<char*>(address));
    size_t bytes = entry ? entry.mapped() : 0;
    used -= bytes;
    return bytes;
  }

  bool holds(const void* address) {
    Lock lock(mutex_);
    auto byte = static_cast<const char*>(address);
    auto entry = sizes_.upper_bound(byte);
    if (entry == sizes_.begin()) return false;
    --entry;
    return byte < entry->first + entry->second;
  }

  std::atomic<size_t> used{0};

 private:
  std::mutex mutex_;
  std::map<const char*, size_t> sizes_;
};

// Never destroyed, since PyTorch frees memory while the process exits.
Allocations& device = *new Allocations;
Allocations& pinned = *new Allocations;

size_t free_memory() { return total_memory() - CONTEXT_BYTES - device.used; }

// Zero a range by giving its pages back, so that it takes up no room however often it is read.
void zero_unbacked(void* address, size_t bytes) {
  const uintptr_t page = getpagesize();
  char* start = static_cast<char*>(address);
  char* end = start + bytes;
  char* first_page = start + (-reinterpret_cast<uintptr_t>(start) % page);
  char* last_page = end - reinterpret_cast<uintptr_t>(end) % page;
  memset(start, 0, first_page - start);
  memset(last_page, 0, end - last_page);
  madvise(first_page, last_page - first_page, MADV_DONTNEED);
  madvise(first_page, last_page - first_page, MADV_HUGEPAGE);  // fewer faults for whoever reads it
}

}  // namespace

bool device_can_reach(const void* address) { return device.holds(address) || pinned.holds(address); }

EXPORT cudaError_t cudaMalloc(void** address, size_t bytes) {
  return bytes > free_memory() ? fail(cudaErrorMemoryAllocation) : device.allocate(address, bytes);
}

EXPORT cudaError_t cudaFree(void* address) { return device.release(address); }
EXPORT cudaError_t cudaHostAlloc(void** address, size_t bytes) { return pinned.allocate(address, bytes); }
EXPORT cudaError_t cudaFreeHost(void* address) { return pinned.release(address); }
EXPORT cudaError_t cudaGetSymbolAddress(void** address) { return cudaMalloc(address, 4096); }

EXPORT cudaError_t cudaHostRegister(void* address, size_t bytes) {
  pinned.add(address, bytes);
  return cudaSuccess;
}

EXPORT cudaError_t cudaHostUnregister(void* address) {
  return pinned.remove(address) ? cudaSuccess : fail(cudaErrorHostMemoryNotRegistered);
}

EXPORT cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = free_memory();
  *total = total_memory();
  return cudaSuccess;
}

EXPORT cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  if (pinned.holds(address)) attributes->type = cudaMemoryTypeHost;
  if (device.holds(address)) attributes->type = cudaMemoryTypeDevice;
  return cudaSuccess;
}

// Triton asks for the device's address of each argument, and so refuses a tensor that is on the CPU.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr address) {
  if (address && !device_can_reach(reinterpret_cast<void*>(address))) return CUDA_ERROR_INVALID_VALUE;
  return to_driver(answer(static_cast<CUdeviceptr*>(value), address));
}

// In a dry run a large copy moves nothing, and the host receives zeros.
EXPORT cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  count(COPIES);
  if (is_capturing(stream)) return cudaSuccess;
  if (!is_dry() || bytes <= DRY_LIMIT) {
    memmove(to, from, bytes);
  } else if (!device.holds(to)) {
    zero_unbacked(to, bytes);
  }
  return cudaSuccess;
}

EXPORT cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return wait_for_device();
}

EXPORT cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

EXPORT cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  count(COPIES);
  if (!is_capturing(stream) && (!is_dry() || bytes <= DRY_LIMIT)) memset(to, value, bytes);
  return cudaSuccess;
}

EXPORT cudaError_t cudaMemset(void* to, int value, size_t bytes) { return cudaMemsetAsync(to, value, bytes, nullptr); }
