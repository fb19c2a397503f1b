"""Builds the CPU kernels: each source once for each instruction set, on Linux with OpenMP if the compiler has it.

A source install builds the baseline and the best instruction set of this machine. FASTNN_BUILD_ALL=1 builds them all.
"""

import os
import re
import runpy
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

CPU = Path("fastnn/_cpu")
INCLUDES = [str(CPU / "simd"), str(CPU / "runtime"), "fastnn/_math", "fastnn/_system"]
CHECKED = bool(os.environ.get("FASTNN_SANITIZE"))  # see `make sanitize`
GENERATED = f"build/cython{'-checked' * CHECKED}"
INSTRUCTION_SETS = runpy.run_path(str(CPU / "runtime/instruction_sets.py"))["INSTRUCTION_SETS"]
TARGET = sysconfig.get_platform()
WINDOWS, MACOS = TARGET.startswith("win"), TARGET.startswith("macosx")
# On macOS, ARCHFLAGS says which CPUs a build is for; a Python for both says "universal2".
if not re.search("x86_64|amd64", CPUS := os.environ.get("ARCHFLAGS", TARGET)) or "arm64" in CPUS:
    INSTRUCTION_SETS = {"baseline": INSTRUCTION_SETS["baseline"]}

# Contraction is off so that a result's bits do not depend on which copy of a loop computed it.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]
FLAGS += ["-fvisibility=hidden", "-Werror=switch"]
# Python 3.11 leaves the first to MSVC. GCC spills 32-byte vectors to a stack aligned to 16 (its bug 54412).
MINGW = ["-DMS_WIN64=", "-D_USE_MATH_DEFINES", "-DNDEBUG", "-Wa,-muse-unaligned-vector-move"] * WINDOWS
STATIC = ["-static"] * WINDOWS  # Python does not look for a compiler's DLLs on the PATH
FLAGS += MINGW
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"] * CHECKED
FLAGS += [*SANITIZERS, "-O1", "-g1", "-fno-wrapv"] * CHECKED
# These checks double the build's time. AddressSanitizer still sees an access through a null or stray pointer.
FLAGS += ["-fno-sanitize=null,object-size,pointer-overflow,vptr", "-fno-sanitize-address-use-after-scope"] * CHECKED
# Has GCC interleave the long chains of neighbouring vectors, which powers and exponentials gain from.
INTERLEAVING = ["-fschedule-insns", "-fsched-pressure", "-fno-sched-interblock"]
# Lets GCC keep a memoryview's fields in registers, which small tiles gain from.
LIGHT_VIEWS = ["--param=sra-max-scalarization-size-Ospeed=256"]
DIRECTIVES = {"language_level": 3, "cdivision": True, "wraparound": False, "auto_pickle": False, "binding": False}
DIRECTIVES |= {"boundscheck": CHECKED, "initializedcheck": CHECKED}
SHARED = "_fastnn_cython"  # Cython's code for memoryviews, which each module would compile again; a global name
MEMORYVIEWS = f"fastnn._cpu.{SHARED}"
# A Python frame would be a sixth of a small call.
COMPILED_PYTHON = [Path(f"fastnn/_{name}.py") for name in ("bias", "lrn", "reduce")]

OPENMP_PROGRAM = "#include <omp.h>\nint main() { return omp_get_max_threads() < 1; }\n"


def headers_of(source: Path) -> set[Path]:
    """All that a source includes, so that a change rebuilds no more than it must."""
    text = source.read_text("utf-8")
    direct = {path for path in Path("fastnn").rglob("*.h*") if f'"{path.name}"' in text}
    direct |= {path for path in CPU.glob("*/*.pxd") if f".{path.stem} cimport" in text}
    direct |= {path for path in CPU.glob("*/*.pxi") if f'/{path.name}"' in text}
    direct |= {path for path in source.parent.glob(f"{source.stem}.pxd") if path != source}
    return direct.union(*map(headers_of, direct))


def module(source: Path, instruction_set: str | None = None) -> Extension:
    vector_bytes, features = INSTRUCTION_SETS[instruction_set or "baseline"]
    return Extension(
        ".".join(source.with_suffix("").parts) + (f"_{instruction_set}" if instruction_set else ""),
        [str(source)],
        language="c++",
        include_dirs=[*INCLUDES, str(source.parent), numpy.get_include()],
        depends=sorted(map(str, headers_of(source))),
        define_macros=[("FASTNN_VECTOR_BYTES", str(vector_bytes)), ("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=FLAGS + [f"-m{feature}" for feature in features],
        extra_link_args=SANITIZERS + STATIC,
    )


class BuildKernels(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or min(os.cpu_count() or 1, 8)
        self.compiler = self.compiler or ("mingw32" if WINDOWS else None)  # MSVC has no vector extensions

    def build_extensions(self) -> None:
        if not os.environ.get("FASTNN_BUILD_ALL"):
            best = self.best_instruction_set()
            unwanted = INSTRUCTION_SETS.keys() - ({best} if CHECKED else {"baseline", best})
            self.extensions[:] = [one for one in self.extensions if one.name.rpartition("_")[2] not in unwanted]
            for spare in (one for one in self.extensions if one.name.endswith("_baseline") and best != "baseline"):
                spare.extra_compile_args += ["-O1"]  # it only runs if the install moves to an older CPU
        threads = next(extension for extension in self.extensions if extension.name.endswith(".threads"))
        threads.libraries = ["pthread"]
        if not (WINDOWS or MACOS):  # whose threads come from the system; see system.h
            threads.libraries += ["dl"]
            self.add_openmp()
        if not CHECKED and self.probe("int main() {}\n", ["-Werror", *INTERLEAVING], []):
            for extension in self.extensions:
                extension.extra_compile_args += INTERLEAVING * bool(re.search(r"\.(window|normalise)_", extension.name))
        if self.probe("int main() {}\n", ["-Werror", *LIGHT_VIEWS], []):
            for extension in self.extensions:
                extension.extra_compile_args += LIGHT_VIEWS * bool(re.search(r"\.(map|reduce|window)_", extension.name))
        for extension in self.extensions:
            options = {"compiler_directives": DIRECTIVES, "shared_utility_qualified_name": MEMORYVIEWS, "quiet": True}
            extension.sources = cythonize([extension], build_dir=f"{GENERATED}/{extension.name}", **options)[0].sources
        super().build_extensions()

    def add_openmp(self) -> None:
        if not self.probe(OPENMP_PROGRAM, ["-fopenmp"], ["-fopenmp"]):
            print("warning: this compiler has no OpenMP, so fastnn will run on one thread", file=sys.stderr)
            return
        for extension in self.extensions:
            if extension.name != MEMORYVIEWS and "cython.parallel" in Path(extension.sources[0]).read_text("utf-8"):
                extension.extra_compile_args += ["-fopenmp"]
                extension.extra_link_args += ["-fopenmp"]

    def best_instruction_set(self) -> str:
        def runs(name: str) -> bool:
            missing = "".join(f' + (cpu_supports("{feature}") < 1)' for feature in INSTRUCTION_SETS[name].features)
            program = f'#include "system.h"\nint main() {{ return 0{missing}; }}\n'
            return self.probe(program, ["-std=c++17"], STATIC, run=True)

        return next(filter(runs, reversed(INSTRUCTION_SETS)), "baseline")

    def probe(self, program: str, compiling: list[str], linking: list[str], run: bool = False) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text(program)
            try:
                objects = self.compiler.compile([str(source)], folder, None, INCLUDES, extra_postargs=compiling)
                self.compiler.link_executable(objects, "probe", folder, extra_postargs=linking, target_lang="c++")
                return not run or subprocess.call([Path(folder, "probe")]) == 0
            except (CompileError, LinkError, OSError):
                return False


kernels = sorted(CPU.glob("kernels/*.pyx"), reverse=True)  # the slowest to compile starts first
extensions = [module(source, name) for source in kernels for name in INSTRUCTION_SETS]
extensions += map(module, sorted({*Path("fastnn").rglob("*.pyx"), *COMPILED_PYTHON} - {*kernels}))
plain = {"extra_compile_args": ["-O2", "-g0", *MINGW], "extra_link_args": STATIC}
extensions += [Extension(MEMORYVIEWS, [f"{GENERATED}/{SHARED}.c"], **plain)]
setup(ext_modules=extensions, cmdclass={"build_ext": BuildKernels})
