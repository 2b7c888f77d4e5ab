#include "cc/cpu/isa.h"

namespace tf_sparse {

const char* IsaName(Isa isa) {
  return isa == Isa::kAvx512 ? "avx512" : isa == Isa::kAvx2 ? "avx2" : "baseline";
}

const std::vector<Isa>& SupportedIsas() {
  static const auto* const supported = [] {
    auto* isas = new std::vector<Isa>{Isa::kBaseline};
#ifdef __x86_64__
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
      isas->push_back(Isa::kAvx2);
    if (__builtin_cpu_supports("avx512f")) isas->push_back(Isa::kAvx512);
#endif
    return isas;
  }();
  return *supported;
}

}  // namespace tf_sparse
