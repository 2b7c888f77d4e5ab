"""The CUDA toolkit, which is looked for only under --config=cuda."""

def _cuda_toolkit(context):
    python = context.os.environ.get("PYTHON", "python3")
    result = context.execute([python, context.path(Label("//build_support:cuda.py"))])
    if result.return_code != 0:
        fail(result.stderr)
    found = json.decode(result.stdout)
    context.symlink(found["runtime"], "libcudart_static.a")

    # nvcc finds its parts by its own path, and the C++ compiler on the PATH.
    script = '#!/bin/sh\nPATH="{}" exec "{}" "$@"\n'
    context.file("nvcc", script.format(context.os.environ["PATH"], found["nvcc"]))
    context.file("BUILD", 'exports_files(["libcudart_static.a", "nvcc"])\n')

cuda_toolkit = repository_rule(_cuda_toolkit, environ = ["CUDA_HOME", "PATH", "PYTHON"], local = True)
