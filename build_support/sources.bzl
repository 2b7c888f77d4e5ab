"""Sources and flags of both builds. Plain literals only: Bazel loads this and setup.py runs it."""

# Includes no framework.
CORE_SOURCES = [
    "cc/cpu/apply.cc",
    "cc/cpu/buffers.cc",
    "cc/cpu/deduplicate.cc",
    "cc/cpu/gradient_reader.cc",
    "cc/cpu/half_rows.cc",
    "cc/cpu/huge_pages.cc",
    "cc/cpu/isa.cc",
    "cc/cpu/merge_plan.cc",
    "cc/cpu/pack_bags.cc",
    "cc/cpu/pool.cc",
    "cc/cpu/sort_ids.cc",
    "cc/cpu/team.cc",
]

# TensorFlow's headers cost each of these some 15 s, so keep them few.
OP_SOURCES = [
    "cc/kernels/deduplicate_kernel.cc",
    "cc/kernels/lookup_kernels.cc",
    "cc/kernels/variable_kernels.cc",
    "cc/ops/ops.cc",
]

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

LINK_FLAGS = ["-pthread"]

# A symbol that TensorFlow lacks fails the build, not the user's import.
OP_LINK_FLAGS = ["-Wl,-z,defs"]
