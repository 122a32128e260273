// cuBLAS and cuBLASLt. They accept whatever PyTorch's own checks have let through, and count each product.
#include <cstring>

#include "mock.h"

namespace {

constexpr size_t HEURISTIC_RESULT_BYTES = 96;

int product() {
  count(LIBRARY_CALLS);
  return 0;
}

}  // namespace

EXPORT int cublasLtMatmul() { return product(); }
EXPORT int cublasGemmEx() { return product(); }
EXPORT int cublasGemmStridedBatchedEx() { return product(); }
EXPORT int cublasSgemmEx() { return product(); }
EXPORT int cublasSgemm_v2() { return product(); }
EXPORT int cublasDgemm_v2() { return product(); }
EXPORT int cublasSgemmStridedBatched() { return product(); }
EXPORT int cublasDgemmStridedBatched() { return product(); }
EXPORT int cublasSgemv_v2() { return product(); }
EXPORT int cublasDgemv_v2() { return product(); }
EXPORT int cublasDotEx() { return product(); }
EXPORT int cublasSdot_v2() { return product(); }
EXPORT int cublasDdot_v2() { return product(); }

EXPORT int cublasCreate_v2(void** handle) { return make_handle(handle); }
EXPORT int cublasLtMatmulDescCreate(void** handle) { return make_handle(handle); }
EXPORT int cublasLtMatmulPreferenceCreate(void** handle) { return make_handle(handle); }
EXPORT int cublasLtMatrixLayoutCreate(void** handle) { return make_handle(handle); }
EXPORT int cublasGetMathMode(void*, int* mode) { return answer(mode, 0); }
EXPORT int cublasGetPointerMode_v2(void*, int* mode) { return answer(mode, 0); }
EXPORT size_t cublasLtGetVersion() { return 130100; }

// There is always one algorithm.
EXPORT int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void* results,
                                          int* found) {
  memset(results, 0, HEURISTIC_RESULT_BYTES);
  return answer(found, 1);
}
