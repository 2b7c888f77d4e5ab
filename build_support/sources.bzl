"""Sources and flags of both builds. Plain literals only: Bazel loads this and setup.py runs it."""

# Includes no framework.
CORE_SOURCES = [
    "cc/cpu/apply.cc",
    "cc/cpu/buffers.cc",
    "cc/cpu/deduplicate.cc",
    "cc/cpu/gradient_reader.cc",
    "cc/cpu/half_rows.cc",
    "cc/cpu/huge_pages.cc",
    "cc/cpu/initial_rows.cc",
    "cc/cpu/isa.cc",
    "cc/cpu/key_index.cc",
    "cc/cpu/key_set.cc",
    "cc/cpu/key_table.cc",
    "cc/cpu/keys.cc",
    "cc/cpu/merge_plan.cc",
    "cc/cpu/pack_bags.cc",
    "cc/cpu/pages.cc",
    "cc/cpu/place_sampler.cc",
    "cc/cpu/pool.cc",
    "cc/cpu/score.cc",
    "cc/cpu/search.cc",
    "cc/cpu/sort_ids.cc",
    "cc/cpu/team.cc",
]

# TensorFlow's headers cost each of these some 15 s, so keep them few.
OP_SOURCES = [
    "cc/kernels/deduplicate_kernel.cc",
    "cc/kernels/key_step_kernels.cc",
    "cc/kernels/key_table_kernels.cc",
    "cc/kernels/lookup_kernels.cc",
    "cc/kernels/retrieval_kernels.cc",
    "cc/kernels/variable_kernels.cc",
    "cc/ops/key_ops.cc",
    "cc/ops/ops.cc",
    "cc/ops/retrieval_ops.cc",
]

# Kernels, which any C++ compiler can also build to run on the host.
GPU_SOURCES = [
    "cc/gpu/apply.cu",
    "cc/gpu/keys.cu",
    "cc/gpu/merge.cu",
    "cc/gpu/pool.cu",
    "cc/gpu/score.cu",
    "cc/gpu/write.cu",
]

CUDA_SOURCES = ["cc/gpu/runtime.cu"]

GPU_OP_SOURCES = ["cc/kernels/gpu_kernels.cc"]

PYTHON_SOURCES = ["cc/python/core_module.cc"]

COMPILE_FLAGS = [
    "-std=c++17",  # TensorFlow's abseil does not link from C++20
    "-O3",
    "-g0",
    "-DNDEBUG",  # as TensorFlow was built; its headers' layout depends on it
    "-fPIC",
    "-pthread",
    "-fvisibility=hidden",
    "-ffp-contract=off",  # the same bits on every instruction set
    "-fno-math-errno",  # lets square roots vectorise
    "-Wall",
    "-Wno-psabi",  # wide vectors never cross a call: see cc/cpu/isa.h
]

NVCC_FLAGS = [
    "-std=c++17",
    "-O3",
    "-DNDEBUG",
    "-fmad=false",  # the arithmetic of the CPU
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    "-gencode=arch=compute_75,code=compute_75",  # PTX, which the driver compiles for older cards
    "-gencode=arch=compute_80,code=sm_80",
    "-gencode=arch=compute_90,code=sm_90",
    "-gencode=arch=compute_90,code=compute_90",  # and for newer ones
]

LINK_FLAGS = ["-pthread"]

# TensorFlow exports a CUDA runtime of its own. Ours is static, hidden and before it on the link
# line, or some calls would silently bind to that.
CUDA_LINK_FLAGS = [
    "-Wl,--exclude-libs,ALL",
    "-ldl",
    "-lrt",
]

# A symbol that TensorFlow lacks fails the build, not the user's import.
OP_LINK_FLAGS = ["-Wl,-z,defs"]
