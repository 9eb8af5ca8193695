"""Fails unless every job in $NEEDS succeeded. To GitHub, a skipped required job is a success."""

import json
import os
import sys


def objections(needs: dict[str, dict[str, str]]) -> list[str]:
    if not needs:
        return ["there is no job to judge"]
    results = {job: state.get("result") for job, state in needs.items()}
    return [f"{job}: {result}" for job, result in results.items() if result != "success"]


if __name__ == "__main__":
    sys.exit("\n".join(objections(json.loads(os.environ["NEEDS"]))) or None)
