// What a rule may ask of its value type besides + - * /. The CPU's vector type (cpu/lanes.h) has
// the same functions.
#ifndef TF_SPARSE_CC_CORE_SCALAR_H_
#define TF_SPARSE_CC_CORE_SCALAR_H_

#include <cmath>

#ifdef __CUDACC__
#define TF_SPARSE_HOST_DEVICE __host__ __device__
#else
#define TF_SPARSE_HOST_DEVICE
#endif

namespace tf_sparse {

TF_SPARSE_HOST_DEVICE inline float Sqrt(float x) { return sqrtf(x); }

TF_SPARSE_HOST_DEVICE inline float Pow(float x, float exponent) { return powf(x, exponent); }

// A NaN in `b` comes through.
TF_SPARSE_HOST_DEVICE inline float Max(float a, float b) { return a > b ? a : b; }

TF_SPARSE_HOST_DEVICE inline bool AnyEqual(float a, float b) { return a == b; }

TF_SPARSE_HOST_DEVICE inline float WhereEqual(float a, float b, float then, float otherwise) {
  return a == b ? then : otherwise;
}

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CORE_SCALAR_H_
