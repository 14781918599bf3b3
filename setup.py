"""Builds the two C extensions. Without a compiler, NumPy gives the same results more slowly."""

from setuptools import Extension, setup

COMMON = {
    "define_macros": [("Py_LIMITED_API", "0x030B0000")],
    "py_limited_api": True,
    "optional": True,
}

kernel = Extension(
    "trainmod.optim._kernel",
    sources=["trainmod/optim/kernel.c", "trainmod/optim/pool.c"],
    depends=["trainmod/optim/pool.h", "trainmod/optim/updates.h"],
    # A contracted multiply-add rounds once where NumPy rounds twice. The last two flags change no
    # result; they let the compiler vectorise square roots and comparisons.
    extra_compile_args=["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"],
    extra_link_args=["-pthread"],
    **COMMON,
)
staging = Extension("trainmod.module._staging", sources=["trainmod/module/staging.c"], **COMMON)

setup(ext_modules=[kernel, staging], options={"bdist_wheel": {"py_limited_api": "cp311"}})
