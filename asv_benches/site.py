"""An asv plugin that adjusts what `asv publish` writes."""

import os
from typing import Any

from asv.publishing import OutputPublisher


class Adjustments(OutputPublisher):  # type: ignore[misc]
    name = "adjustments"
    order = -1  # before asv's own pages

    @classmethod
    def publish(cls, conf: Any, repo: Any, benchmarks: Any, graphs: Any, revisions: Any) -> None:
        # The CPU set has no values in a GPU's history, and the other way round.
        for name in list(benchmarks):
            if not any(graph.get_data() for graph in graphs.get_graph_group(name)):
                del benchmarks[name]
        if repository := os.environ.get("GITHUB_REPOSITORY"):
            conf.project_url = f"{os.environ['GITHUB_SERVER_URL']}/{repository}"
            conf.show_commit_url = f"{conf.project_url}/commit/"
