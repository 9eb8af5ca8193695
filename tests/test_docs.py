"""The docs' figures are those of the stored runs, their links resolve, and their examples run."""

import re

import pytest

from harness import ROOT
from rafters.bench import publish, results
from rafters.core import backends

each_page = pytest.mark.parametrize("page", publish.pages(ROOT), ids=lambda page: page.name)


@each_page
def test_tables_match_the_results(page):
    text = page.read_text()
    assert publish.filled(text, publish.load_runs(ROOT)) == text, "run `make docs`"


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ("overview softmax/models", "| cuda.warp | 4.00 | 8.00 | missing | wrong | 80% | 2.00x |"),
        ("headline softmax/models/example", "| torch | 8.00 | 4.00 | 2.00x | 80% |"),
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


@each_page
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
        assert not anchor or anchor in [h.lower().replace(" ", "-") for h in headings]


def run_example(page):
    """The names that a page's one Python example defines."""
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    names = {}
    exec(code, names)
    return names


def test_the_readme_example_runs():
    names = run_example("README.md")
    assert names["probabilities"].sum(-1).tolist() == pytest.approx([1] * 8, rel=1e-5)
    assert names["logits"].grad[:, 0].min() > 0.9


def test_the_attention_example_runs():
    names = run_example("docs/attention.md")
    assert names["layer"].rpb.grad.any()
    assert (names["out"].shape, names["lse"].shape) == ((2, 28, 28, 4, 32), (2, 28, 28, 4))


def test_the_selection_example_runs():
    names = run_example("docs/selection.md")
    assert names["values"].equal(names["scores"].topk(50).values)
    assert names["columns"][-1, :5].tolist() == [0, 1, 2, -1, -1]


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
        ("attention", "na2d"),
        ("selection", "topk"),
        ("hadamard", "hadamard_rotate"),
        ("matmul", "matmul"),
    ],
)
def test_every_kernel_is_described(topic, operator):
    page = (ROOT / f"docs/{topic}.md").read_text()
    unnamed = [] if topic == "matmul" else ["torch"]
    assert [name for name in backends(operator) if f"`{name}`" not in page] == unnamed
