// Memory and waiting, for core.py. Without nvcc the host stands in for the card.

#include <cstdint>

#ifdef __CUDACC__
#include <cuda_runtime.h>
#else
#include <sys/mman.h>
#endif

#pragma GCC visibility push(default)

// Each function returns null, or what went wrong.
extern "C" {

#ifdef __CUDACC__
static const char* Problem(cudaError_t result) {
  return result == cudaSuccess ? nullptr : cudaGetErrorString(result);
}

const char* card_allocate(void** memory, int64_t bytes) {
  return Problem(cudaMalloc(memory, bytes));
}
const char* card_pin(void** memory, int64_t bytes) {
  return Problem(cudaMallocHost(memory, bytes));
}
const char* card_free(void* memory, int64_t) { return Problem(cudaFree(memory)); }
const char* card_wait() { return Problem(cudaDeviceSynchronize()); }
#else
// Pages that are never touched take no memory, so an array can have more than 2^31 elements.
const char* card_allocate(void** memory, int64_t bytes) {
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kFlags, -1, 0);
  return *memory == MAP_FAILED ? "out of memory" : nullptr;
}
const char* card_pin(void** memory, int64_t bytes) { return card_allocate(memory, bytes); }
const char* card_free(void* memory, int64_t bytes) {
  return munmap(memory, bytes) == 0 ? nullptr : "the memory was not allocated";
}
const char* card_wait() { return nullptr; }
#endif
}

#pragma GCC visibility pop
