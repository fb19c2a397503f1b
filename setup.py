"""Builds the CPU kernels: each source once for each instruction set, with OpenMP if the compiler has it."""

import os
import sys
import sysconfig
import tempfile
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

CPU = Path("fastnn/_cpu")
HEADERS = sorted(map(str, (CPU / "rows").iterdir()))
CHECKED = bool(os.environ.get("FASTNN_BOUNDS_CHECKS"))

# Contraction is off so that a result's bits do not depend on which copy of a loop computed it.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]
FLAGS += ["-fvisibility=hidden"]
INSTRUCTION_SETS = {"baseline": []}
if sysconfig.get_platform().endswith("x86_64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]

OPENMP_FLAGS = [(["-fopenmp"], ["-fopenmp"]), (["-Xpreprocessor", "-fopenmp"], ["-lomp"])]  # the second is Apple's
OPENMP_PROGRAM = "#include <omp.h>\nint main() { return omp_get_max_threads() < 1; }\n"


def modules(package: str, sources: list[Path], flags: list[str]) -> list[Extension]:
    extensions = [
        Extension(
            f"{package}.{source.stem}",
            [str(source)],
            language="c++",
            include_dirs=[str(CPU / "rows")],
            depends=HEADERS,
            extra_compile_args=FLAGS + flags,
        )
        for source in sources
    ]
    directives = {"language_level": 3, "cdivision": True, "wraparound": False, "auto_pickle": False}
    directives |= {"boundscheck": CHECKED, "initializedcheck": CHECKED}
    return cythonize(
        extensions,
        build_dir=f"build/cython{'-checked' * CHECKED}/{package}",
        compiler_directives=directives,
        quiet=True,
    )


class BuildKernels(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or min(os.cpu_count() or 1, 8)

    def build_extensions(self) -> None:
        team = next(extension for extension in self.extensions if extension.name.endswith(".team"))
        for compiling, linking in OPENMP_FLAGS:
            if self.builds_openmp(compiling, linking):
                team.extra_compile_args = team.extra_compile_args + compiling
                team.extra_link_args, team.libraries = linking, ["dl"]
                break
        else:
            print("warning: this compiler has no OpenMP, so fastnn will run on one thread", file=sys.stderr)
        super().build_extensions()

    def builds_openmp(self, compiling: list[str], linking: list[str]) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "openmp.cpp")
            source.write_text(OPENMP_PROGRAM)
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=compiling)
                self.compiler.link_executable(objects, "openmp", folder, extra_postargs=linking, target_lang="c++")
            except (CompileError, LinkError):
                return False
        return True


kernels = sorted(CPU.glob("kernels/*.pyx"), reverse=True)  # the slowest to compile starts first
extensions = [
    module for name, flags in INSTRUCTION_SETS.items() for module in modules(f"fastnn._cpu.{name}", kernels, flags)
]
extensions += modules("fastnn._cpu", sorted(CPU.glob("*.pyx")), [])
setup(ext_modules=extensions, cmdclass={"build_ext": BuildKernels})
