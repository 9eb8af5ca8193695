"""Plain asv commands work, and measure each commit's own kernels."""

import importlib
import json
import os

import pytest

from checkout import BENCH, append, commit, new_repository
from harness import DEVICE, EXHAUSTIVE, ROOT, run_python
from rafters.bench.suites import SUITES

pytest.importorskip("asv")

BENCHMARK = {
    "cpu": "softmax.Cpu.track_128x1024_float32",
    "cuda": "softmax.Variants.track_64x1024x1024_bfloat16_dim1",
}[DEVICE]
BREAKAGE = "\nsoftmax = lambda x, *_, **__: x\n"


def test_every_series_is_tracked(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    for suite in SUITES:
        importlib.import_module(f"asv_benches.{suite}")
    classes = importlib.import_module("asv_benches.tracking").Tracked.__subclasses__()
    assert [c.series for c in classes] == [series for suite in SUITES.values() for series in suite]
    assert all("setup_cache" in vars(c) for c in classes)


def test_run_and_publish(tmp_path):
    repository = new_repository(tmp_path / "repository")

    def asv(*arguments):
        inherited = {"PYTHONPATH": os.environ.get("PYTHONPATH")}  # without this checkout
        return run_python("-m", "asv", *arguments, cwd=repository, HOME=tmp_path, **inherited)

    def stored(commit_hash):
        (file,) = repository.glob(f".asv/results/*/{commit_hash[:8]}*.json")
        data = json.loads(file.read_text())
        return dict(zip(data["result_columns"], data["results"][BENCHMARK], strict=False))

    package = repository / "packages/softmax/src/rafters/softmax/__init__.py"
    package.write_text(package.read_text() + "\n")
    good = commit(repository)
    package.write_text(package.read_text() + BREAKAGE)  # only in the working tree, so far
    asv("machine", "--yes")
    absent = 'BASELINES["natten"] = Baseline("nowhere", ("nowhere",))\n'
    append(repository / BENCH / "baselines.py", absent)
    assert "the baseline natten is missing" in asv("run", "--bench", BENCHMARK)

    result = stored(good)
    assert result["params"][0][:2] == ["'rafters'", "'torch'"]
    assert all(0 < seconds < 1 for seconds in result["result"][:2])
    assert result["stats_q_25"][0] <= result["result"][0] <= result["stats_q_75"][0]

    if EXHAUSTIVE:
        broken = commit(repository)
        with pytest.raises(AssertionError, match="rafters wrong"):
            asv("run", f"{good}..{broken}", "--bench", BENCHMARK, "--show-stderr")
        assert stored(broken)["result"][0] is None

    asv("publish")
    graphs = repository.glob(f".asv/html/graphs/**/{BENCHMARK}.json")
    graph = next(file for file in graphs if "summary" not in file.parts)
    assert json.loads(graph.read_text())[0][1][:2] == pytest.approx(result["result"][:2], rel=1e-3)


@pytest.mark.exhaustive
def test_record_catches_up(tmp_path):
    repository = new_repository(tmp_path / "repository")
    for suite in SUITES:
        (repository / f"asv_benches/{suite}.py").write_text("")
    (repository / "asv_benches/quick.py").write_text("def track_one():\n    return 1\n")

    def record():
        run_python("-m", "asv_benches", "record", cwd=repository, HOME=tmp_path)
        files = repository.glob(".asv/results/*/*-sources-*.json")
        return {json.loads(text := file.read_text())["commit_hash"]: text for file in files}

    first = commit(repository)
    before = record()
    assert list(before) == [first]
    later = [commit(repository), commit(repository)]
    after = record()
    assert set(after) == {first, *later}
    assert after[first] == before[first]
    assert record() == after
    assert all(set(json.loads(text)["params"]) == {"machine", "python"} for text in after.values())


def test_stored_history_opens_whole(tmp_path):
    """Users keep asv's results, so names and versions must last. Never edit asv_history.json."""
    repository = new_repository(tmp_path / "repository")
    stored = json.loads((ROOT / "tests/asv_history.json").read_text())
    stored["commit_hash"] = commit(repository)
    append(repository / ".asv/results/stored/result.json", json.dumps(stored))
    for command in ("machine --yes --machine stored", "run --bench just-discover", "publish"):
        run_python("-m", "asv", *command.split(), cwd=repository, HOME=tmp_path)

    benchmarks = json.loads((repository / ".asv/html/index.json").read_text())["benchmarks"]
    for name, (values, (lines,), *_) in stored["results"].items():
        (graph,) = repository.glob(f".asv/html/graphs/branch-main/**/{name}.json")
        ((_, drawn),) = json.loads(graph.read_text())
        shown = zip(benchmarks[name]["params"][0], drawn, strict=True)
        kept = {line: value for line, value in zip(lines, values, strict=True) if value > 0}
        assert {line: value for line, value in shown if value} == pytest.approx(kept, rel=1e-3)
