// Streams, events and graph capture. All work is over as soon as it is issued, so only the rules of capture are kept.
#include <set>

#include "mock.h"

namespace {

// Any two events are this far apart, so every race is a tie.
constexpr float ELAPSED_MS = 20;

// The capture under way: its streams, and the events through which another stream can join it.
struct Capture {
  std::mutex mutex;
  std::set<cudaStream_t> streams;
  std::set<cudaEvent_t> events;
  std::atomic<unsigned long long> id{0};
};
Capture& capture = *new Capture;

}  // namespace

bool is_capturing(cudaStream_t stream) {
  Lock lock(capture.mutex);
  return capture.streams.count(stream);
}

bool any_capture() {
  Lock lock(capture.mutex);
  return !capture.streams.empty();
}

cudaError_t wait_for_device() {
  count(SYNCS);
  return any_capture() ? fail(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

EXPORT cudaError_t cudaDeviceSynchronize() { return wait_for_device(); }
EXPORT cudaError_t cudaStreamSynchronize() { return wait_for_device(); }
EXPORT cudaError_t cudaEventSynchronize() { return wait_for_device(); }

EXPORT cudaError_t cudaStreamCreate(cudaStream_t* stream) { return make_handle(stream); }
EXPORT cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream) { return make_handle(stream); }
EXPORT cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream) { return make_handle(stream); }
EXPORT cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return answer(priority, 0); }

EXPORT cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventCreate(cudaEvent_t* event) { return make_handle(event); }
EXPORT cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event) { return make_handle(event); }
EXPORT cudaError_t cudaEventElapsedTime(float* ms) { return answer(ms, ELAPSED_MS); }

EXPORT cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  Lock lock(capture.mutex);
  if (capture.streams.count(stream)) {
    capture.events.insert(event);
  } else {
    capture.events.erase(event);
  }
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecord(event, stream);
}

EXPORT cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event) {
  Lock lock(capture.mutex);
  if (!capture.events.count(event)) return cudaSuccess;
  if (!stream) return fail(cudaErrorStreamCaptureImplicit);
  capture.streams.insert(stream);
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamBeginCapture(cudaStream_t stream) {
  Lock lock(capture.mutex);
  capture.streams.insert(stream);
  capture.id++;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  Lock lock(capture.mutex);
  capture.streams.clear();
  capture.events.clear();
  return make_handle(graph);
}

EXPORT cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return answer(status, is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

EXPORT cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                            unsigned long long* id, cudaGraph_t* graph) {
  if (id) *id = capture.id;
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(8);
  return cudaStreamIsCapturing(stream, status);
}

EXPORT cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* nodes) { return answer(nodes, 1); }
EXPORT cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable) { return make_handle(runnable); }

EXPORT cudaError_t cudaGraphLaunch() {
  count(REPLAYS);
  return cudaSuccess;
}
