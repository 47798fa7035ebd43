// The cuBLAS and hipBLAS functions that Shoal calls, with their real signatures. Python computes each GEMM.
#include <stdint.h>
#include <stdlib.h>

typedef struct { int64_t stream, workspace, math; } Handle;
int (*on_gemm)(int64_t* fields, double alpha, double beta);

#define GEMM(name, T, PLAIN) \
  int name##StridedBatched(Handle* handle, int transa, int transb, int m, int n, int k, const T* alpha, \
                           const T* a, int lda, long long sa, const T* b, int ldb, long long sb, const T* beta, \
                           T* c, int ldc, long long sc, int batch) { \
    int64_t fields[] = {handle->stream, handle->workspace, handle->math, sizeof(T), transa - PLAIN, transb - PLAIN, \
                        m, n, k, batch, (int64_t)a, lda, sa, (int64_t)b, ldb, sb, (int64_t)c, ldc, sc}; \
    return on_gemm(fields, *alpha, *beta); \
  }
#define SINGLE(name, v2, T) \
  int name##v2(Handle* handle, int transa, int transb, int m, int n, int k, const T* alpha, const T* a, int lda, \
               const T* b, int ldb, const T* beta, T* c, int ldc) { \
    return name##StridedBatched(handle, transa, transb, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta, c, ldc, 0, 1); \
  }
#define LIBRARY(prefix, v2, PLAIN) \
  int prefix##Create##v2(Handle** handle) { return !(*handle = calloc(1, sizeof(Handle))); } \
  int prefix##SetStream##v2(Handle* handle, void* stream) { \
    handle->stream = (int64_t)stream, handle->workspace = 0; \
    return 0; \
  } \
  GEMM(prefix##Sgemm, float, PLAIN) GEMM(prefix##Dgemm, double, PLAIN) \
  SINGLE(prefix##Sgemm, v2, float) SINGLE(prefix##Dgemm, v2, double)

LIBRARY(cublas, _v2, 0)
LIBRARY(hipblas, , 111)

int cublasSetMathMode(Handle* handle, int mode) { return handle->math = mode, 0; }

int cublasSetWorkspace_v2(Handle* handle, void* workspace, size_t size) {
  return handle->workspace = size, (uintptr_t)workspace % 256 ? 7 : 0;
}
