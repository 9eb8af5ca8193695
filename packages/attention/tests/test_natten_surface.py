"""The stand-in has the names, signatures and defaults of NATTEN's releases, or the manual says how
it differs. `scripts/list_natten_names.py` makes the lists from their source packages."""

import importlib
import importlib.util
import inspect
import pickle
import re
from fnmatch import fnmatchcase
from functools import reduce
from pathlib import Path

import pytest

from harness import ROOT
from rafters.attention.compat.surface import MODULES

RELEASES = {"0.14": ["0.14.6", "0.15.1"], "0.17": ["0.17.5"], "0.21": ["0.21.7"]}
each_api = pytest.mark.parametrize("api", RELEASES)


def listed(api):
    """(module, name, signature or None)"""
    for release in RELEASES[api]:
        for line in (
            (Path(__file__).parent / f"natten_releases/{release}.txt").read_text().split("\n")
        ):
            if match := re.fullmatch(r"(.+):([\w.]+)(\(.*\))?", line):
                yield match.groups()


def offered(api):
    for part in MODULES[api]:
        module = importlib.import_module(f"natten.{part}".rstrip("."))
        yield from ((module.__name__, name) for name in module.__all__)


def found(module, name):
    return reduce(getattr, name.split("."), importlib.import_module(module))


def has_signature(x, name, expected):
    signature = inspect.signature(x)
    if name.endswith(".apply"):  # it takes no keywords
        return bool(signature.bind(*expected.split(",")))
    own = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return str(inspect.Signature(own)) == expected


def differences(api):
    """By the manual's heading, the paths under `natten`."""
    missing, changed = set(), set()
    for module, name, signature in listed(api):
        try:
            x = found(module, name)
        except (ImportError, AttributeError):
            missing.add(f"{module}.{name.partition('.')[0]}")
        else:
            if signature and not has_signature(x, name, signature):
                changed.add(f"{module}.{name}")
    theirs = {(module, name) for module, name, _ in listed(api)}
    added = {".".join(pair) for pair in set(offered(api)) - theirs}
    kinds = {"Left out": missing, "Added": added, "Other signatures": changed}
    return {kind: {path.removeprefix("natten.") for path in own} for kind, own in kinds.items()}


def documented(heading, api):
    """The patterns in the second column of that table's rows for this API."""
    section = (ROOT / "docs/migration.md").read_text().split(f"### {heading}\n")[1].split("\n#")[0]
    rows = [line.split("|") for line in section.splitlines() if line.startswith("|")]
    return [x for row in rows if api in row[1] for x in re.findall("`(.*?)`", row[2])]


@each_api
def test_the_manual_has_each_difference_and_no_other(natten_of, api):
    natten_of(api)
    for heading, paths in differences(api).items():
        patterns = documented(heading, api)
        unlisted = [
            path for path in sorted(paths) if not any(fnmatchcase(path, p) for p in patterns)
        ]
        assert unlisted == [], heading
        assert [p for p in patterns if not any(fnmatchcase(path, p) for path in paths)] == []


@each_api
def test_a_signature_differs_only_by_taking_more(natten_of, api):
    natten_of(api)
    changed = differences(api)["Other signatures"]
    for module, name, signature in listed(api):
        if f"{module}.{name}".removeprefix("natten.") in changed:
            theirs = inspect.signature(eval(f"lambda {signature[1:-1]}: None")).parameters.values()
            ours = dict(inspect.signature(found(module, name)).parameters)
            ours.pop("self", None)
            assert [p.name for p in theirs] == [*ours][: len(theirs)]
            assert all(p.default in (p.empty, ours.pop(p.name).default) for p in theirs)
            assert all(p.default is not p.empty for p in ours.values())


@each_api
def test_what_is_left_out_says_so(natten_of, api):
    natten_of(api)
    missing = differences(api)["Left out"]
    assert missing
    for module, name, _ in listed(api):
        if f"{module}.{name}".removeprefix("natten.") in missing:
            with pytest.raises(ImportError, match=r"is not offered by rafters.*docs/migration"):
                exec(f"from {module} import {name}", {})


def test_probes_get_a_plain_no_and_errors_name_the_api_that_has_it(natten_of):
    natten = natten_of("0.21")
    assert importlib.util.find_spec("natten.libnatten") is None
    assert not hasattr(natten.functional, "FusedNeighborhoodAttention2D")
    with pytest.raises(AttributeError, match=r"offered under api='0\.17'\."):
        _ = natten.functional.FusedNeighborhoodAttention2D
    with pytest.raises(ModuleNotFoundError, match=r"offered under api='0\.14' and api='0\.17'"):
        importlib.import_module("natten.flops")


@each_api
def test_every_function_and_class_pickles(natten_of, api):
    natten_of(api)
    objects = [found(*pair) for pair in offered(api)]
    objects += [x.apply for x in objects if isinstance(x, type) and x.__name__.endswith("Function")]
    callables = [x for x in objects if inspect.isfunction(x) or type(x) is type]
    assert len(callables) > 60
    assert all(pickle.loads(pickle.dumps(x)) is x for x in callables if x is not type(None))
