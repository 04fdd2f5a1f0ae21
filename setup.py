"""Maps the top-level folders into the `kshot` namespace and builds the CPU kernels."""

import platform
import sys
from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import find_namespace_packages, setup

FOLDERS = ["kernels", "engine", "eval", "bench"]

packages = find_namespace_packages(include=[*FOLDERS, *(f"{name}.*" for name in FOLDERS)], exclude=["*__pycache__"])
native = Pybind11Extension(
    "kshot.kernels._native",
    sorted(glob("csrc/*.cpp")),
    depends=glob("csrc/*.h"),
    cxx_std=17,
    extra_compile_args=["-O3", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing"],
    extra_link_args=["-fopenmp"],
)

with ParallelCompile():
    setup(
        packages=["kshot", *(f"kshot.{name}" for name in packages)],
        package_dir={"kshot": "kshot", **{f"kshot.{name}": name for name in FOLDERS}},
        package_data={"": ["*"]},
        exclude_package_data={"": ["*.so"]},
        # The kernels are x86's. Elsewhere the torch twins do their work.
        ext_modules=[native] if sys.platform == "linux" and platform.machine() == "x86_64" else [],
    )
