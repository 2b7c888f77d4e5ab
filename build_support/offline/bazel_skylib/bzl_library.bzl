"""Bazel's own Java toolchains declare such targets, which nothing here builds."""

def bzl_library(name, **_arguments):
    native.filegroup(name = name)
