"""An asv environment that runs each commit's sources on the interpreter that runs asv.

asv's own environments would install torch again for every commit. The kernels come from the
commit; the workloads and the timer come from the working tree, so all commits face the same ones.
"""

import os
import sys
from pathlib import Path
from typing import Any

from asv import util
from asv.console import log
from asv.environment import Environment

from . import REPLAYED

_BENCH_SOURCES = Path(__file__).resolve().parents[1] / "packages/bench/src"
_PRINT_WARNINGS = "from rafters.bench import baselines; print(*baselines.warnings_for(), sep='\\n')"


class Sources(Environment):  # type: ignore[misc]
    tool_name = "sources"
    matches_python_fallback = False
    _has_warned = False

    def __init__(self, conf: Any, python: str, requirements: Any, variables: Any) -> None:
        self._requirements = requirements  # asv reads this before it sets it
        super().__init__(conf, python, requirements, variables)

    @classmethod
    def matches(cls, python: str) -> bool:
        return python == "{}.{}".format(*sys.version_info)

    def check_presence(self) -> bool:
        return os.path.isdir(self._path)

    def _setup(self) -> None:
        os.makedirs(self._path)

    def install_project(self, conf: Any, repo: Any, commit_hash: str) -> None:
        self.checkout_project(repo, commit_hash)
        self._set_build_dirs(self._build_root, None)
        self._set_installed_commit_hash(commit_hash)
        if not self._has_warned and REPLAYED not in os.environ:
            self._has_warned = True
            self._warn_of_missing_baselines()

    def _warn_of_missing_baselines(self) -> None:
        """asv hides what a benchmark prints. A child asks, so that this process holds no GPU."""
        printed = self.run(["-c", _PRINT_WARNINGS], valid_return_codes=None)
        for line in filter(None, printed.splitlines()):
            log.warning(line)

    def run(self, args: list[str], **options: Any) -> Any:
        packages = sorted(Path(self._build_root).glob("packages/*/src"))
        paths = [_BENCH_SOURCES, *packages, *filter(None, [os.environ.get("PYTHONPATH")])]
        variables = {**options.pop("env", os.environ), **self._global_env_vars}
        variables["PYTHONPATH"] = variables["ASV_PYTHONPATH"] = os.pathsep.join(map(str, paths))
        return util.check_output([sys.executable, *args], env=variables, **options)
