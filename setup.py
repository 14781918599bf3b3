"""Builds the optimizers' kernel. Without a compiler, NumPy gives the same results more slowly."""

from setuptools import Extension, setup

kernel = Extension(
    "trainmod.optim._kernel",
    sources=["trainmod/optim/kernel.c", "trainmod/optim/pool.c"],
    depends=["trainmod/optim/pool.h", "trainmod/optim/updates.h"],
    # A contracted multiply-add rounds once where NumPy rounds twice. The last two flags change no
    # result; they let the compiler vectorise square roots and comparisons.
    extra_compile_args=["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"],
    extra_link_args=["-pthread"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    optional=True,
)

setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
