"""The benchmark's own logic. Nothing here depends on how fast anything runs."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import arithmetic, gradients, ratios, report, targets
from benchmarks.__main__ import main
from benchmarks.contenders import CONTENDERS
from benchmarks.lab import Lab
from benchmarks.process import Limits, Worker, WorkerError
from benchmarks.race import in_turn, summarise
from benchmarks.reference import large, models
from benchmarks.workload import MODELS, OPTIONAL_MODELS, SMALLER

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
    assert summarise([2.0, 9.0, 1.0])["seconds"] == 2


def test_a_ratio_pairs_the_rounds_so_that_a_slow_spell_cancels():
    machine = [1, 5, 2, 9, 1, 3, 7]
    assert ratios.paired([3 * x for x in machine], machine) == ratios.Ratio(3, 3, 3)


@pytest.mark.parametrize(("count", "low", "high"), [(6, 1, 6), (9, 2, 8), (21, 6, 16)])
def test_an_interval_is_the_sign_tests(count, low, high):
    ratio = ratios.median(range(count, 0, -1))
    assert (ratio.low, ratio.high) == (low, high)


def test_too_few_rounds_win_nothing():
    assert not ratios.median([5] * (ratios.FEWEST_ROUNDS - 1)).wins
    assert not ratios.geometric_mean([[5] * 21, [5] * 2]).wins
    assert f"{ratios.median([5])}" == "5.00x"


def test_equal_contenders_seldom_win_and_the_mean_keeps_to_its_interval():
    noise = np.random.default_rng(0).lognormal(0, 0.3, (1000, 2, 21))
    assert 0 < sum(ratios.paired(*race).wins for race in noise) <= 25
    mean = ratios.geometric_mean([list(2 * a / b) for a, b in noise[:6]])
    assert 1.6 < mean.low < 2 < mean.high < 2.4


def test_rows_without_a_gradient_are_no_needed_work():
    layer, x = torch.nn.Linear(3, 5), torch.ones(8, 3)
    assert arithmetic.needed_flops(lambda: layer(x).sum()) == 2 * (2 * 8 * 3 * 5)
    assert arithmetic.needed_flops(lambda: layer(x)[:2].sum()) == 2 * (2 * 2 * 3 * 5)
    x.requires_grad_()
    assert arithmetic.needed_flops(lambda: layer(x)[:2].sum()) == 3 * (2 * 2 * 3 * 5)


def test_the_cosine_takes_all_gradients_as_one():
    exact = {"a": np.array([3.0]), "b": np.array([[4.0]])}
    assert gradients.cosine({**exact, "b": np.zeros((1, 1))}, exact) == pytest.approx(0.6)


def measured(seconds, status="right", peak_mb=100):
    times = summarise(seconds if isinstance(seconds, list) else [seconds] * 6)
    sizes = {"peak_mb": peak_mb, "imports_mb": 50, "first_step_seconds": 1}
    return {"status": status, "reason": "off", "step": times, "forward_backward": times, **sizes}


@pytest.fixture
def results():
    def model():
        contenders = {"onnxruntime": measured(1), "eager": measured(2, peak_mb=200)}
        return {"flops": 1e11, "peaks": {"torch": 100}, "contenders": contenders}

    return {
        "date": "2000-01-01",
        "machine": {"processor": "a processor", "threads": 2, "python": "3.11"},
        "libraries": {"torch": "2"},
        "models": {name: model() for name in MODELS},
        "optimizer": {},
    }


def judged(results, goal):
    """The first target with this goal, which is that of `onnxruntime`."""
    target = next(target for target in targets.judge(results) if target.goal.startswith(goal))
    return target.status, target.measured


def test_the_mean_is_geometric_and_leaves_out_xor(results):
    results["models"]["xor"]["contenders"]["eager"] = measured(1000)
    results["models"]["mlp"]["contenders"]["eager"] = measured(128)
    assert judged(results, "2x as") == ("met", "4.00x (4.00 to 4.00)")
    results["models"]["cnn"]["contenders"]["eager-channels-last"] = measured(2 / 4096)
    assert judged(results, "2x as") == ("missed", "**1.00x (1.00 to 1.00)**")


def test_only_a_right_peer_has_to_be_beaten(results):
    cnn = results["models"]["cnn"]["contenders"]
    cnn["executorch-recipe"] = measured(0.5, "wrong")
    assert judged(results, "a win")[0] == "met"
    cnn["compile"] = measured(0.5)
    assert judged(results, "a win")[0] == "missed"


def test_a_lead_whose_interval_reaches_one_is_no_win(results):
    results["models"]["cnn"]["contenders"]["compile"] = measured([1.5] * 5 + [0.9])
    status, figures = judged(results, "a win")
    assert status == "missed"
    assert "cnn **1.50x (0.90 to 1.50)**" in figures


def test_a_wrong_backend_of_ours_wins_nothing(results):
    results["models"]["xor"]["contenders"]["onnxruntime"] = measured(0.001, "wrong")
    assert judged(results, "4x")[0] == judged(results, "at most 0.5")[0] == "missed"


def test_a_target_is_not_met_by_leaving_a_model_out(results):
    assert judged(results, "1.3x on each")[0] == judged(results, "at most 0.75")[0] == "met"
    del results["models"]["minilm"]
    assert judged(results, "1.3x on each")[0] == "not measured"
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
    assert "| PyTorch eager | right | 2,000 | 2,000 | 50 (50%) | 200 | 150 | 1.00 |" in once
    assert "| `cnn` | 2.00x (2.00 to 2.00) |" in once
    assert "Targets" not in once
    assert "smollm_lora" in page.with_suffix(".svg").read_text()


def test_every_model_that_can_be_asked_for_is_in_the_repository():
    assert set(MODELS) <= models.CASES.keys()
    assert {*OPTIONAL_MODELS, *SMALLER, *SMALLER.values()} == large.CASES.keys()


@linux
def test_missing_models_are_explained(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["--reference", str(tmp_path / "models.py")])
    assert "Pass --reference PATH" in capsys.readouterr().err
