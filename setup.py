"""What is compiled: three C files, and through mypyc the modules that every launch runs through.

All are optional. Without them the same source runs as Python, threads and NumPy copy, ctypes
calls the CUDA driver, and NumPy's arrays are never pinned.
"""

import importlib.util
import os
import sys
import sysconfig

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

# Code that is traced cannot be here: a compiled function refuses a traced integer for an int.
LAUNCH_PATH = {
    "": "_locks",
    "_placement": "history tuner contest",
    "_memory": "process regions validity ordering timeline series tasks pool storage operand "
    "tracker",
    "_plan": "records nodes",
    "_execute": "engine executor submit launch placing pipeline copying residency mover arrays "
    "views lifetime spares access filling reports recording graphs",
    "_api": "signatures",
    "_fleet": "tolls dispatch launches splitting",
}


class Build(build_ext):
    def run(self):
        super().run()
        if (
            os.path.exists(self.get_ext_fullpath(self.extensions[0].name))  # there is a compiler
            and importlib.util.find_spec("mypyc")
            and not sysconfig.get_config_var("Py_GIL_DISABLED")  # compiled locks rely on the GIL
            and not self.editable_mode  # or a compiled module would hide each edit of its source
        ):
            try:
                self.compile_launch_path()
            except CCompilerError as error:
                self.warn(f"the launch path is not compiled, and will be slower: {error}")

    def compile_launch_path(self):
        from mypyc.build import mypycify

        files = [
            os.path.join("hetmem", folder, f"{name}.py")
            for folder, names in LAUNCH_PATH.items()
            for name in names.split()
        ]
        options = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent"]
        options += ["--no-site-packages", f"--cache-dir={os.devnull}"]
        self.distribution.ext_modules = mypycify(
            options + files,
            opt_level=os.environ.get("MYPYC_OPT_LEVEL", "2"),
            debug_level="0",
            group_name="hetmem._launch_path",
        )
        shared = self.distribution.ext_modules[0]
        shared.sources.append("hetmem/_multiply.c")
        shared.define_macros.append(("PyNumber_Multiply", "hetmem_multiply"))
        if sys.platform == "linux":  # it calls into Python some hundreds of times for each launch
            shared.extra_compile_args = [*shared.extra_compile_args, "-fno-plt"]
        second = build_ext(self.distribution)
        second.inplace, second.build_lib = self.inplace, self.build_lib
        second.ensure_finalized()
        second.run()


setup(
    ext_modules=[
        Extension(
            "hetmem._cores._native",
            ["hetmem/_cores/_native.c"],
            depends=[f"hetmem/_cores/{name}.h" for name in ("system", "team", "copy", "stream")],
            optional=True,
        ),
        Extension("hetmem._memory._allocator", ["hetmem/_memory/_allocator.c"], optional=True),
        Extension("hetmem_cuda._calls", ["plugins/hetmem_cuda/_calls.c"], optional=True),
    ],
    cmdclass={"build_ext": Build},
)
