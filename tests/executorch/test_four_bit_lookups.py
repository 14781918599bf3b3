"""A large 4-bit base is looked up two bytes at a time, with the same results."""

from tests.exporter.graphs import Case
from tests.exporter.stored_matrices import each_use
from trainmod.backends.executorch.lower import stored as lowering
from trainmod.ir import stored


def test_each_set_of_levels_gets_one_table(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "TILE", 1024)
    case, sizes = Case("executorch", {"n": 3}), []
    results = each_use(case, ["int4 tall", "int4 wide", "int4 table", "grouped nibbles"])
    for worth in (1 << 20, 0):
        monkeypatch.setattr(lowering, "_WORTH_FOURS", worth)
        case.check(results, tmp_path)
        sizes.append((tmp_path / "graph.pte").stat().st_size)
    assert round((sizes[1] - sizes[0]) / 2**20) == 2
