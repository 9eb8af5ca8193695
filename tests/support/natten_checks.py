"""What the tests of the stand-in for NATTEN share."""

import importlib
import sys

import pytest

from rafters.attention.compat import install_as_natten, switches


@pytest.fixture
def natten_of(monkeypatch):
    """Installs an API, and imports it. The test's end undoes both."""

    def ours():
        return {name: m for name, m in sys.modules.items() if name.partition(".")[0] == "natten"}

    def install(*api):
        install_as_natten(*api)
        return importlib.import_module("natten")

    before = ours()
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(switches, "_settings", {**switches._settings})
    yield install
    sys.meta_path[:] = [x for x in sys.meta_path if "attention.compat" not in type(x).__module__]
    for name in ours():
        del sys.modules[name]
    sys.modules.update(before)
