"""The docs' figures are those of the stored runs, their links resolve, and their examples run."""

import copy
import importlib.metadata
import re
import shlex
import textwrap

import pytest
from typer.testing import CliRunner

from harness import ROOT, run_python
from rafters.bench import cli, publish, results, suites
from rafters.core import backends

each_page = pytest.mark.parametrize("page", publish.pages(ROOT), ids=lambda page: page.name)


def test_tables_match_the_results():
    runs = publish.load_runs(ROOT)
    for page in publish.pages(ROOT):
        text = page.read_text()
        assert publish.filled(text, runs) == text, f"{page.name}: run `make docs`"


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ("overview softmax/models", "| cuda.warp | 4.00 | 8.00 | missing | wrong | 80% | 2.00x |"),
        ("headline softmax/models/example", "| torch | 8.00 | 4.00 | 2.00x | 80% of a copy |"),
        ("shares softmax/models", "| torch | 40% |"),
        ("eager softmax/models", "| example | 9.00 | 12.0 |"),
        ("setup softmax", "2026-12-25, with torch 2.11.0."),
    ],
)  # fmt: skip
def test_a_stale_table_is_rewritten(request_, expected):
    runs = {"softmax": results.load(ROOT / "packages/bench/tests/format_1.json")}
    page = publish.filled(f"a\n<!-- {request_} -->\nstale\n<!-- end -->\nb", runs)
    assert "stale" not in page
    assert expected in page
    assert page.startswith(f"a\n<!-- {request_} -->\n")
    assert page.endswith("\n<!-- end -->\nb")


def test_the_setup_names_only_the_rivals_that_were_timed():
    run = results.load(ROOT / "packages/bench/tests/format_1.json")
    run.versions |= {"natten": "1", "quack-kernels": "2"}
    run.series[0].cases[0].of("torch").implementation = "quack"
    page = publish.filled("<!-- setup softmax -->\n<!-- end -->", {"softmax": run})
    assert "with torch 2.11.0, quack-kernels 2." in page


def test_the_worst_workload_is_found():
    run = results.load(ROOT / "packages/bench/tests/format_1.json")
    cases = run.series[0].cases
    slow = copy.deepcopy(cases[0])
    slow.label, slow.of("rafters").samples = "slow", [16e-6]
    cases[:] = cases[0], slow, cases[0]
    page = publish.filled("<!-- headline softmax/worst -->\n<!-- end -->", {"softmax": run})
    assert re.findall(r"softmax (\w+)\*? \|.* (\S+x) ", page) == [("slow", "0.50x")]


@each_page
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
        assert not anchor or anchor in [h.lower().replace(" ", "-") for h in headings]


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return list(map(textwrap.dedent, found))


def snippets(page, language):
    return "\n".join(blocks(page, language))


def run_example(page):
    """The names that a page's Python defines."""
    names = {}
    exec(snippets(page, "python"), names)
    return names


def test_no_page_has_python_that_is_not_run():
    with_python = {page.stem for page in publish.pages(ROOT) if snippets(page, "python")}
    tested = (re.fullmatch(r"test_the_(\w+)_example_runs", name) for name in globals())
    assert {name.lower() for name in with_python} == {match[1] for match in tested if match}


@each_page
def test_commands_have_their_options_and_targets(page):
    for words in (shlex.split(line, comments=True) for line in snippets(page, "sh").splitlines()):
        if words[:1] == ["rafters"]:
            assert CliRunner().invoke(cli.app, [*words[1:], "--help"]).exit_code == 0, words
        elif words[:1] == ["make"]:
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()


def test_every_series_has_one_faultless_result_of_one_card():
    runs = publish.load_runs(ROOT)
    for suite in suites.SUITES:
        wanted = [series.name for series in suites.select([suite], "cuda")]
        wanted += ["drawn"] * (suite in suites.DISTRIBUTIONS)
        assert sorted(series.name for series in publish.series_of(suite, runs)) == sorted(wanted)
    assert len({run.device for run in runs.values()}) == 1
    assert not any(run.faults() for run in runs.values())


def test_the_readme_example_runs():
    names = run_example("README.md")
    assert names["probabilities"].sum(-1).tolist() == pytest.approx([1] * 8, rel=1e-5)
    assert names["best"].equal(names["probabilities"].topk(50).values)


def test_the_operators_example_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("RAFTERS_CACHE_DIR", str(tmp_path))
    names = run_example("docs/operators.md")
    assert [call.operator for call in names["calls"]] == ["softmax", "softmax_backward"]
    assert "rafters." not in str(names["standard"].graph)
    assert [call.kernel for call in names["planned"]] == ["cuda.strip"] * 4
    assert len([*tmp_path.rglob("*.cubin")]) >= 2


def test_the_softmax_example_runs():
    names = run_example("docs/softmax.md")
    assert names["probabilities"].sum(-1).tolist() == pytest.approx([1] * 8, rel=1e-5)
    assert names["logits"].grad[:, 0].min() > 0.9


def test_the_loss_example_runs():
    names = run_example("docs/loss.md")
    assert names["same_loss"].item() == pytest.approx(names["loss"].item())
    assert names["head"].weight.grad.any()


@pytest.mark.exhaustive
def test_the_migration_example_runs():
    """In a process of its own, as it changes what `import natten` finds."""
    installed = [own.version for own in importlib.metadata.distributions(name="transformers")]
    if installed[:1] != ["4.53.3"]:
        pytest.skip("needs transformers 4.53.3")
    check = "print(all(p.grad.any() for n, p in model.named_parameters() if n.endswith('rpb')))"
    assert run_python("-c", f"{snippets('docs/migration.md', 'python')}\n{check}") == "True\n"


ROW_SUM_CHECK = """
import sys, torch, rafters
rafters.__path__ = [*rafters.__path__, sys.argv[1]]
from harness import DEVICE, H100
from rafters.bench.kernels import calls_of
from rafters.sums.ops import row_sum

x = torch.randint(-4, 5, (3, 77, 5), device=DEVICE).half().permute(2, 0, 1).requires_grad_()
(call,) = calls_of(lambda: row_sum(x.to("meta")), H100)
name, (launch,) = call.kernel, call.launches()
assert launch.cubin().startswith(b"\\x7fELF")
for function in (row_sum, torch.compile(row_sum, fullgraph=True, backend="aot_eager")):
    y = function(x, backend=name if DEVICE == "cuda" else "auto")
    assert y.equal(x.double().sum(-1, keepdim=True).half())
    assert torch.autograd.grad(y.sum(), x)[0].eq(1).all()
print(name)
"""


def test_the_development_example_runs(tmp_path):
    """In a process of its own, as it registers an operator, and asv would find its class."""
    page = "docs/development.md"
    *files, benchmark = blocks(page, "cuda") + blocks(page, "python")
    for text in files:
        file = tmp_path / text.split()[1]
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    code = f"{ROW_SUM_CHECK}\n{benchmark}\nprint(*vars(Models))"
    printed = run_python("-c", code, tmp_path, cwd=ROOT).split()
    assert printed[0] == "cuda.warp"
    assert "track_4096x50257_bfloat16" in printed


def test_the_attention_example_runs():
    names = run_example("docs/attention.md")
    assert names["layer"].rpb.grad.any()
    assert (names["out"].shape, names["lse"].shape) == ((2, 28, 28, 4, 32), (2, 28, 28, 4))


def test_the_selection_example_runs():
    names = run_example("docs/selection.md")
    assert names["values"].equal(names["scores"].topk(50).values)
    assert names["columns"][-1, :5].tolist() == [0, 1, 2, -1, -1]


def test_the_sampling_example_runs():
    names = run_example("docs/sampling.md")
    assert names["probs"].gather(1, names["tokens"][:, None]).all()
    assert names["own_tokens"][0] == names["logits"][0].argmax()


def test_the_routing_example_runs():
    names = run_example("docs/routing.md")
    assert names["weights"].sum(-1).tolist() == pytest.approx([2.5] * 16)
    assert names["logits"].grad.count_nonzero() == names["experts"].numel()


def test_the_hadamard_example_runs():
    names = run_example("docs/hadamard.md")
    x, weight = names["x"], names["weight"]
    assert (names["y"] - x @ weight.T).abs().max() < 1e-2
    assert (names["restored"] - x).abs().max() < 0.1 * x.abs().max()


def test_the_matmul_example_runs():
    names = run_example("docs/matmul.md")
    exact = names["x"].double() @ names["weight"].double().T
    assert (names["y"] - exact).abs().max() < 1e-6 * exact.abs().max()
    assert (names["out"] - exact).abs().max() < 1e-3 * exact.abs().max()
    assert names["weight"].grad.shape == (768, 1024)


@pytest.mark.parametrize(
    ("topic", "operator"),
    [
        ("softmax", "softmax"),
        ("loss", "linear_cross_entropy"),
        ("sampling", "sample"),
        ("routing", "route"),
        ("attention", "na2d"),
        ("attention", "na2d_qk"),
        ("selection", "topk"),
        ("hadamard", "hadamard_rotate"),
        ("matmul", "matmul"),
    ],
)
def test_every_kernel_is_described(topic, operator):
    page = (ROOT / f"docs/{topic}.md").read_text()
    unnamed = [] if topic == "matmul" else ["torch"]
    assert [name for name in backends(operator) if f"`{name}`" not in page] == unnamed
