"""Runs that were saved elsewhere reach asv's history and its site."""

import json
import sys

import pytest

from checkout import SOFTMAX, append, commit, new_repository, snapshot
from harness import ROOT, attempt, rarely, run_python
from rafters.bench.environment import source_hash

pytest.importorskip("asv")

SHAPE = "4096x131072-bfloat16"
BENCHMARK = "softmax.Models.track_4096x131072_bfloat16"


@pytest.fixture
def repository(tmp_path):
    return new_repository(tmp_path / "repository")


def saved_run(repository, only=SHAPE, factors=None):
    """The docs' run, cut down and scaled, as if it had measured this working tree."""
    run = json.loads((ROOT / "docs/results/softmax.json").read_text())
    folders = list(repository.glob("packages/*/src/rafters"))
    run |= {
        "source_hash": source_hash(folders),
        "suite_hashes": {"softmax": source_hash(folders, "softmax")},
        "device": "NVIDIA H200",
        "versions": {"python": "3.13.1"},
    }
    for series in run["series"]:
        series["cases"] = [case for case in series["cases"] if only in case["label"]]
        for m in (m for case in series["cases"] for m in case["measurements"]):
            m["samples"] = [s * (factors or {}).get(m["implementation"], 1) for s in m["samples"]]
    file = repository.parent / "run.json"
    file.write_text(json.dumps(run))
    return file


def replay(repository, *arguments):
    command = (sys.executable, "-m", "asv_benches", "replay", *arguments)
    return attempt(*command, cwd=repository, HOME=repository.parent)


def publish(repository, **environment):
    run_python("-m", "asv", "publish", cwd=repository, **environment)
    return lambda name: json.loads((repository / ".asv/html" / name).read_text())


@pytest.mark.exhaustive
def test_every_graph_opens_with_ours_and_a_baseline(repository):
    file = saved_run(repository, only="")
    measured = commit(repository)
    append(repository / SOFTMAX / "ops.py", "\n")
    commit(repository)
    assert replay(repository, file).returncode == 0
    assert replay(repository, saved_run(repository, only="1x151936"), "main").returncode == 0

    site = publish(repository, GITHUB_SERVER_URL="https://example.invalid", GITHUB_REPOSITORY="a/b")
    index = site("index.json")
    assert index["params"] == {"machine": ["NVIDIA-H200"], "python": ["3.13"], "branch": ["main"]}
    assert index["show_commit_url"] == "https://example.invalid/a/b/commit/"
    values = {}
    for name, benchmark in index["benchmarks"].items():
        graph = site(f"graphs/branch-main/machine-NVIDIA-H200/python-3.13/{name}.json")
        assert index["revision_to_hash"][str(graph[0][0])] == measured
        values[name] = dict(zip(benchmark["params"][0][:8], graph[0][1], strict=False))
        assert values[name]["'torch'"] > 0
        assert any(value for line, value in values[name].items() if "rafters" in line)
    assert values[f"{BENCHMARK}_memory"]["'rafters'"] == 2 * 4096 * 131072 * 2
    assert index["benchmarks"][f"{BENCHMARK}_memory"]["unit"] == "bytes"
    assert not [name for name in values if "Cpu" in name]


@pytest.mark.exhaustive
def test_a_slowdown_of_ours_is_listed_at_its_commit(repository):
    commits = []
    for i in range(6):
        append(repository / SOFTMAX / "ops.py", "\n")
        commits.append(commit(repository))
        factors = {"rafters": 1.17 if i >= 3 else 1, "torch": 2 if i >= 2 else 1}
        assert replay(repository, saved_run(repository, "262144x64", factors)).returncode == 0
    site = publish(repository)
    ((name, *_, steps),) = site("regressions.json")["regressions"]
    ((before, revision, old, new),) = steps
    assert name == "softmax.Models.track_262144x64_float32('rafters')"
    assert (before, site("index.json")["revision_to_hash"][str(revision)]) == (None, commits[3])
    assert new / old == pytest.approx(1.17, abs=0.005)


def test_runs_find_their_commits_and_a_partial_one_erases_nothing(repository):
    """Another package's change outdates an older file, which has one hash, but not a newer one."""

    def stored():
        (file,) = repository.glob(f".asv/results/NVIDIA-H200/{newest[:8]}-sources-*.json")
        return {name: row[0] for name, row in json.loads(file.read_text())["results"].items()}

    file = saved_run(repository)
    older = json.loads(file.read_text())
    del older["suite_hashes"]
    append(repository / "packages/selection/src/rafters/selection/ops.py", "\n")
    newest = commit(repository)
    assert replay(repository, file).returncode == 0
    before = stored()
    file.write_text(json.dumps(older))
    assert "is from another commit" in replay(repository, file, newest).stderr

    file = saved_run(repository, factors={"rafters": 2})
    run = json.loads(file.read_text())
    del run["suite_hashes"]
    run["series"] = [series for series in run["series"] if series["name"] == "models"]
    ours, torch, *_ = run["series"][0]["cases"][0]["measurements"]
    run["series"][0]["cases"][0]["measurements"] = [ours, torch | {"status": "missing"}]
    file.write_text(json.dumps(run))
    done = replay(repository, file)
    assert done.returncode == 0
    assert "the baseline torch was missing" in done.stdout
    before[BENCHMARK][0] *= 2
    assert stored() == before


@pytest.mark.parametrize(
    ("old", "new", "revision", "message"),
    [
        rarely('"format": 1', '"format": 2', [], "has format 2"),
        rarely('"series": [', '"series": ', [], "is not JSON"),
        rarely('"samples": [', '"samples": [-1, ', [], "is damaged"),
        ('"NVIDIA H200"', '""', [], "is damaged"),
        ('"softmax": "', '"softmax": "0', [], "not those of any of the last 2 commits"),
        ("", "", ["main~"], "is from another commit"),
        ('"shape": [4096', '"shape": [2048', [], f"softmax/models/{SHAPE} with other parameters"),
        ('"suite": "softmax"', '"suite": "other"', [], "none of the workloads"),
    ],
)
def test_a_bad_file_is_refused_by_name(repository, old, new, revision, message):
    append(repository / SOFTMAX / "ops.py", "\n")
    commit(repository)
    append(repository / ".asv/results/benchmarks.json", "{}")
    files = snapshot(repository)
    file = saved_run(repository)
    file.write_text(file.read_text().replace(old, new))
    done = replay(repository, file, *revision)
    assert done.returncode == 2
    assert str(file) in done.stderr
    assert message in done.stderr
    assert snapshot(repository) == files
