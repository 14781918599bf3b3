"""The benchmark's own logic. Nothing here depends on how fast anything runs."""

import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import gradients, report, targets
from benchmarks.__main__ import main
from benchmarks.contenders import CONTENDERS
from benchmarks.lab import Lab
from benchmarks.process import Limits, Worker, WorkerError
from benchmarks.race import in_turn, summarise
from benchmarks.reference import large, models
from benchmarks.workload import MODELS, OPTIONAL_MODELS

linux = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")

EXACT = {"weight": np.linspace(-1, 1, 100), "bias": np.zeros(3)}
ALLOWED = gradients.allowances(EXACT, EXACT)


def draw(**changed):
    return gradients.compare({**EXACT, **changed}, EXACT, ALLOWED)


def test_an_allowance_is_the_largest_of_its_three_terms():
    assert ALLOWED == {"weight": 1e-4, "bias": 1e-6}
    noisy = {**EXACT, "weight": EXACT["weight"] + 1e-3}
    assert gradients.allowances(EXACT, noisy)["weight"] == pytest.approx(4e-3)


@pytest.mark.parametrize(
    "changed",
    [
        {"weight": EXACT["weight"] * 1.1},
        {"weight": EXACT["weight"][::-1]},
        {"weight": EXACT["weight"].reshape(10, 10)},
        {"weight": np.full(100, np.nan)},
        {"bias": np.full(3, 1e-3)},
    ],
)
def test_one_wrong_draw_condemns_a_contender(changed):
    assert next(iter(changed)) in gradients.verdict([draw(**changed), draw()])


def test_a_missing_gradient_is_wrong():
    assert "bias" in gradients.compare({"weight": EXACT["weight"]}, EXACT, ALLOWED).fault


def test_a_small_error_is_forgiven_only_if_another_draw_is_right():
    near = draw(weight=EXACT["weight"] * 1.01)
    assert gradients.verdict([near, near, draw(bias=np.full(3, 1e-7))]) is None
    assert "no draw was right" in gradients.verdict([near] * gradients.DRAWS)


def python_child(code):
    return {"name": "subprocess:call", "args": [sys.executable, "-c", code]}


@linux
@pytest.mark.parametrize(
    ("limits", "task", "reason"),
    [
        (
            Limits(gigabytes=0.1, seconds=60),
            python_child("import time; held = b'x' * 200_000_000; time.sleep(99)"),
            "memory cap",
        ),
        (Limits(seconds=0.3), python_child("import time; time.sleep(99)"), "time limit"),
        (Limits(), python_child("import os; os.kill(os.getppid(), 9)"), "SIGKILL"),
        (Limits(), {"name": "json:loads", "s": "{"}, "JSONDecodeError"),
    ],
)
def test_a_worker_that_misbehaves_is_ended_with_a_reason(tmp_path, limits, task, reason):
    arguments = dict(task)
    with Worker(limits, tmp_path / "log") as worker:
        with pytest.raises(WorkerError, match=reason):
            worker.call(arguments.pop("name"), **arguments)
        assert not Path(f"/proc/{worker.pid}").exists()


@linux
def test_a_failure_is_cached_until_the_limits_widen(tmp_path):
    def prepared(seconds, text):
        lab = Lab(tmp_path, tmp_path, tmp_path, Limits(seconds=seconds))
        return lab.prepared(tmp_path / "entry", "json:loads", s=text)

    assert "error" in prepared(60, "{")
    assert "error" in prepared(60, "1")
    assert prepared(90, "2") == prepared(90, "3") == {"value": 2}


def test_rounds_alternate_and_are_summarised_by_their_median():
    assert [in_turn("abc", number) for number in (0, 1)] == [list("abc"), list("cba")]
    summary = summarise([2.0, 9.0, 1.0])
    assert (summary["seconds"], summary["spread"]) == (2.0, 2.0)


def measured(seconds, status="right", peak_mb=100):
    times = summarise([seconds])
    sizes = {"peak_mb": peak_mb, "imports_mb": 50, "first_step_seconds": 1}
    return {"status": status, "reason": "off", "step": times, "forward_backward": times, **sizes}


@pytest.fixture
def results():
    def contenders():
        return {"onnxruntime": measured(1), "eager": measured(2, peak_mb=200)}

    return {
        "date": "2000-01-01",
        "machine": {"processor": "a processor", "threads": 2, "python": "3.11"},
        "peaks": {"torch": {"version": "2", "gflops": 100}},
        "models": {name: {"flops": 1e11, "contenders": contenders()} for name in MODELS},
        "optimizer": {},
    }


def judged(results, goal):
    (target,) = [target for target in targets.judge(results) if target.goal.startswith(goal)]
    return target.status, target.measured


def test_the_mean_is_geometric_and_leaves_out_xor(results):
    results["models"]["xor"]["contenders"]["eager"] = measured(1000)
    results["models"]["mlp"]["contenders"]["eager"] = measured(128)
    assert judged(results, "1.5x") == ("met", "4.00x")
    results["models"]["cnn"]["contenders"]["eager-channels-last"] = measured(2 / 4096)
    assert judged(results, "1.5x") == ("missed", "**1.00x**")


def test_only_a_right_peer_has_to_be_beaten(results):
    cnn = results["models"]["cnn"]["contenders"]
    cnn["executorch-recipe"] = measured(0.5, "wrong")
    assert judged(results, "ahead")[0] == "met"
    cnn["compile"] = measured(0.5)
    assert judged(results, "ahead")[0] == "missed"


def test_a_wrong_backend_of_ours_wins_nothing(results):
    results["models"]["xor"]["contenders"]["onnxruntime"] = measured(0.001, "wrong")
    assert judged(results, "4x")[0] == judged(results, "at most 0.5")[0] == "missed"


def test_a_target_is_not_met_by_leaving_a_model_out(results):
    assert judged(results, "slower on none")[0] == judged(results, "at most 0.75")[0] == "met"
    del results["models"]["minilm"]
    assert judged(results, "slower on none")[0] == "not measured"
    assert judged(results, "at most 0.75")[0] == "not measured"


def test_publishing_replaces_only_the_results(results, tmp_path):
    failed = {"status": "failed", "reason": "export: no kernel in /home/me/src/op.cc"}
    results["models"]["cnn"]["contenders"]["executorch-recipe"] = failed
    manual = (Path(report.__file__).parents[1] / "docs/performance.md").read_text()
    page = tmp_path / "performance.md"
    page.write_text(manual)
    report.publish(results, page)
    once = page.read_text()
    report.publish(results, page)
    assert page.read_text() == once
    assert once.endswith(manual.partition("<!-- end results -->")[2])
    assert f"{CONTENDERS['executorch-recipe'].label} on `cnn`: `export: no kernel in op.cc`" in once
    assert "| PyTorch eager | right | 2,000 | ±0% | 2,000 | 50 (50%) | 200 | 150 | 1.00 |" in once
    assert "| `cnn` | 2.00x, 0.50 |" in once
    assert "Targets" not in once
    assert "smollm_lora" in page.with_suffix(".svg").read_text()


def test_every_model_that_can_be_asked_for_is_in_the_repository():
    assert set(MODELS) <= models.CASES.keys()
    assert set(OPTIONAL_MODELS) == large.CASES.keys()


@linux
def test_missing_models_are_explained(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["--reference", str(tmp_path / "models.py")])
    assert "Pass --reference PATH" in capsys.readouterr().err
