load(
    "//build_support:sources.bzl",
    "COMPILE_FLAGS",
    "CORE_SOURCES",
    "CUDA_LINK_FLAGS",
    "CUDA_SOURCES",
    "GPU_OP_SOURCES",
    "GPU_SOURCES",
    "LINK_FLAGS",
    "NVCC_FLAGS",
    "OP_LINK_FLAGS",
    "OP_SOURCES",
    "PYTHON_SOURCES",
)

CORE_HEADERS = glob([
    "cc/core/*.h",
    "cc/cpu/*.h",
])

cc_library(
    name = "core",
    srcs = CORE_SOURCES,
    hdrs = CORE_HEADERS,
    copts = COMPILE_FLAGS,
    linkopts = LINK_FLAGS,
    linkstatic = True,
)

config_setting(
    name = "with_cuda",
    define_values = {"cuda": "true"},
)

GPU_HEADERS = glob(["cc/gpu/*.h"])

[genrule(
    name = source.replace("/", "_"),
    srcs = [source] + CORE_HEADERS + GPU_HEADERS,
    outs = [source + ".pic.o"],
    cmd = "$(location @cuda//:nvcc) {} -I. -c {} -o $@".format(" ".join(NVCC_FLAGS), source),
    tags = ["manual"],
    tools = ["@cuda//:nvcc"],
) for source in GPU_SOURCES + CUDA_SOURCES]

CUDA_INPUTS = GPU_OP_SOURCES + GPU_HEADERS + [source + ".pic.o" for source in GPU_SOURCES + CUDA_SOURCES]

cc_binary(
    name = "libtf_sparse_ops.so",
    srcs = OP_SOURCES + glob([
        "cc/kernels/*.h",
        "cc/ops/*.h",
    ]) + select({
        ":with_cuda": CUDA_INPUTS + ["@cuda//:libcudart_static.a"],
        "//conditions:default": [],
    }),
    copts = COMPILE_FLAGS,
    linkopts = OP_LINK_FLAGS + select({
        ":with_cuda": CUDA_LINK_FLAGS,
        "//conditions:default": [],
    }),
    linkshared = True,
    deps = [
        ":core",
        "@python_packages//:tensorflow",
    ],
)

cc_binary(
    name = "_core.so",
    srcs = PYTHON_SOURCES,
    copts = COMPILE_FLAGS,
    linkshared = True,
    deps = [
        ":core",
        "@python_packages//:pybind11",
    ],
)

# Compiles the core again, with the 16-lane loops built for any x86 processor.
cc_test(
    name = "core_test",
    size = "large",  # minutes under ThreadSanitizer
    srcs = CORE_SOURCES + CORE_HEADERS + glob(["cc/tests/*.*"]),
    copts = COMPILE_FLAGS,
    linkopts = LINK_FLAGS,
    local_defines = ['TF_SPARSE_AVX512_TARGET=\\"sse2\\"'],
)
