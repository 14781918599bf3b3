"""Training imports none of the compiler, and no torch."""

import pickle

from tests.conformance.checks import run_python

COMPILER = {"compiler", "frontends", "ir", "lower", "passes"}
# ExecuTorch's bindings need torch before 1.6, so what they import alone is not counted.
IMPORT_EXECUTORCH = """
import sys
from trainmod.backends.executorch import runtime
runtime.bindings()
print(*sys.modules)
"""


def test_training_imports_neither_the_compiler_nor_torch(classifier, tmp_path):
    batch = tmp_path / "batch.pickle"
    batch.write_bytes(pickle.dumps(classifier.batch))
    child = "tests.conformance.children.imports"
    imported = run_python("-m", child, classifier.path, batch, tmp_path).split()

    ours = [name for name in imported if name.startswith("trainmod.")]
    assert "trainmod.module.training_module" in ours
    assert not [name for name in ours if COMPILER.intersection(name.split("."))]
    heavy = {"sympy", "torch"}.intersection(imported)
    if heavy and classifier.backend == "executorch":
        heavy -= set(run_python("-c", IMPORT_EXECUTORCH).split())
    assert not heavy
