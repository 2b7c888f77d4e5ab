workspace(name = "tf_sparse")

load("//build_support:python_packages.bzl", "python_packages")

python_packages(name = "python_packages")
