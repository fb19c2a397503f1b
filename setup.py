"""Builds the CPU kernels: each source once for each instruction set, with OpenMP if the compiler has it."""

import os
import shutil
import subprocess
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
CHECKED = bool(os.environ.get("FASTNN_SANITIZE"))  # see `make sanitize`

# Contraction is off so that a result's bits do not depend on which copy of a loop computed it.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]
FLAGS += ["-fvisibility=hidden"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"] * CHECKED
FLAGS += [*SANITIZERS, "-O1", "-g1", "-fno-wrapv"] * CHECKED
# Has GCC interleave the long chains of neighbouring vectors, which LRN's powers gain from.
INTERLEAVING = ["-fschedule-insns", "-fsched-pressure", "-fno-sched-interblock"]
INSTRUCTION_SETS = {"baseline": []}
if sysconfig.get_platform().endswith("x86_64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]

OPENMP_FLAGS = [(["-fopenmp"], ["-fopenmp"]), (["-Xpreprocessor", "-fopenmp"], ["-lomp"])]  # the second is Apple's
LIBGOMP, OWN_LIBGOMP = "libgomp.so.1", "libgomp-f.so"  # of one length, since one replaces the other in the file
GCC_PROGRAM = "#ifdef __clang__\n#error Clang has another runtime\n#endif\nint main() {}\n"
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
            extra_link_args=[*SANITIZERS],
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
    runtime: Path | None = None

    def run(self) -> None:
        super().run()
        if self.runtime:
            target = Path(self.get_ext_fullpath("fastnn._cpu.team")).with_name(OWN_LIBGOMP)
            target.unlink(missing_ok=True)  # a running process may have it mapped
            shutil.copy(self.runtime, target)

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or min(os.cpu_count() or 1, 8)

    def build_extensions(self) -> None:
        team = next(extension for extension in self.extensions if extension.name.endswith(".team"))
        for compiling, linking in OPENMP_FLAGS:
            if self.builds(OPENMP_PROGRAM, compiling, linking):
                team.extra_compile_args += compiling
                self.runtime = self.copy_libgomp()
                team.define_macros += [("OWN_LIBGOMP", None)] if self.runtime else []
                team.extra_link_args += ["-pthread"] if self.runtime else linking
                team.libraries = ["dl"]
                break
        else:
            print("warning: this compiler has no OpenMP, so fastnn will run on one thread", file=sys.stderr)
        if not CHECKED and self.builds("int main() {}\n", ["-Werror", *INTERLEAVING], []):
            for extension in self.extensions:
                extension.extra_compile_args += INTERLEAVING * extension.name.endswith(".lrn")
        super().build_extensions()

    def copy_libgomp(self) -> Path | None:
        """GCC's OpenMP runtime under a name of its own, so that its settings are fastnn's alone (_cpu/openmp.py)."""
        if sys.platform != "linux" or not self.builds(GCC_PROGRAM, [], []):
            return None
        asked = [*self.compiler.compiler_cxx, f"-print-file-name={LIBGOMP}"]
        original = Path(subprocess.check_output(asked, text=True).strip())
        if not original.is_file():
            return None
        copy = Path(self.build_temp, OWN_LIBGOMP)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(original.read_bytes().replace(f"{LIBGOMP}\0".encode(), f"{OWN_LIBGOMP}\0".encode()))
        return copy

    def builds(self, program: str, compiling: list[str], linking: list[str]) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text(program)
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=compiling)
                self.compiler.link_executable(objects, "probe", folder, extra_postargs=linking, target_lang="c++")
            except (CompileError, LinkError):
                return False
        return True


kernels = sorted(CPU.glob("kernels/*.pyx"), reverse=True)  # the slowest to compile starts first
extensions = [
    module for name, flags in INSTRUCTION_SETS.items() for module in modules(f"fastnn._cpu.{name}", kernels, flags)
]
extensions += modules("fastnn._cpu", sorted(CPU.glob("*.pyx")), [])
setup(ext_modules=extensions, cmdclass={"build_ext": BuildKernels})
