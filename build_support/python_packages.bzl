"""TensorFlow, pybind11 and Python's headers, from the interpreter that $PYTHON names."""

_BUILD = """
package(default_visibility = ["//visibility:public"])

cc_library(
    name = "tensorflow",
    srcs = ["{library}"],
    hdrs = glob(["tensorflow/**"]),
    defines = {defines},
    includes = ["tensorflow"],
)

cc_library(
    name = "pybind11",
    hdrs = glob(["pybind11/**", "python/**"]),
    includes = ["pybind11", "python"],
)
"""

def _run(context, *arguments):
    python = context.os.environ.get("PYTHON", "python3")
    result = context.execute([python] + list(arguments))
    if result.return_code != 0 or result.stdout.strip() == "null":
        fail("Set PYTHON to an interpreter with tensorflow and pybind11.\n" + result.stderr)
    return result.stdout.strip().splitlines()[-1]

def _python_packages(context):
    script = context.path(Label("//build_support:find_tensorflow.py"))
    found = json.decode(_run(context, script, "--flags"))
    library = context.path(found["library"])
    context.symlink(library, library.basename)
    context.symlink(found["include"], "tensorflow")
    context.symlink(found["python_include"], "python")
    context.symlink(_run(context, "-c", "import pybind11; print(pybind11.get_include())"), "pybind11")
    context.file("BUILD", _BUILD.format(library = library.basename, defines = found["defines"]))

python_packages = repository_rule(_python_packages, environ = ["PATH", "PYTHON"], local = True)
