workspace(name = "tf_sparse")

load("//build_support:cuda.bzl", "cuda_toolkit")
load("//build_support:python_packages.bzl", "python_packages")

cuda_toolkit(name = "cuda")

python_packages(name = "python_packages")
