// Compiles one loop body for each instruction set and picks among them at run time.
//
// The build turns off fused multiply-add contraction, so every set gives the same bits. Only a
// search asks for that instruction, and its scores round differently on the baseline.
#ifndef TF_SPARSE_CC_CPU_ISA_H_
#define TF_SPARSE_CC_CPU_ISA_H_

#include <type_traits>
#include <vector>

namespace tf_sparse {

enum class Isa { kBaseline, kAvx2, kAvx512 };

const char* IsaName(Isa isa);

// What this processor and its operating system support, the best last.
const std::vector<Isa>& SupportedIsas();

template <int N>
using LaneCount = std::integral_constant<int, N>;

namespace internal {

// `flatten` inlines all that the body calls, which is what gives it this function's target.
template <class Body>
__attribute__((flatten)) void RunBaseline(const Body& body) {
  body(LaneCount<4>{});
}

#ifdef __x86_64__
template <class Body>
__attribute__((target("avx2,fma"), flatten)) void RunAvx2(const Body& body) {
  body(LaneCount<8>{});
}

// Tests define this as "sse2" to run the 16-lane loops on a processor without AVX-512.
#ifndef TF_SPARSE_AVX512_TARGET
#define TF_SPARSE_AVX512_TARGET "avx512f"
#endif

template <class Body>
__attribute__((target(TF_SPARSE_AVX512_TARGET), flatten)) void RunAvx512(const Body& body) {
  body(LaneCount<16>{});
}
#endif

}  // namespace internal

// Calls body(LaneCount<N>{}), compiled for `isa`, where N floats fill one of its registers.
template <class Body>
void RunOn([[maybe_unused]] Isa isa, const Body& body) {
#ifdef __x86_64__
  if (isa == Isa::kAvx512) return internal::RunAvx512(body);
  if (isa == Isa::kAvx2) return internal::RunAvx2(body);
#endif
  internal::RunBaseline(body);
}

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_ISA_H_
