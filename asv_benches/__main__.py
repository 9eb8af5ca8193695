"""`python -m asv_benches`: the two ways in which a device's history grows."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from asv.console import log
from asv.util import UserError

from rafters.bench.commits import GitError
from rafters.bench.results import ResultFileError

from . import history
from .replay import replay as replay_file

app = typer.Typer(
    help="Add to asv's results, under the name of the GPU's model. Run it beside asv.conf.json.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@app.command()
def record() -> None:
    """Measure the commits of main that this kind of device has no result for."""
    from rafters.bench.environment import device_name

    with _reporting():
        conf, machine = history.configuration(), history.machine_of(device_name())
        if commits := history.unrecorded(conf, machine):
            raise typer.Exit(history.run(conf, machine, commits))
        typer.echo(f"{machine} is up to date")


@app.command()
def replay(
    file: Annotated[Path, typer.Argument(help="A run saved by `rafters bench --json`.")],
    commit: Annotated[
        str | None, typer.Argument(help="Default: the newest on main with the measured sources.")
    ] = None,
) -> None:
    """Store a run that another machine measured. Needs no GPU."""
    with _reporting():
        raise typer.Exit(replay_file(history.configuration(), file, commit))


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    log.enable()
    try:
        yield
    except (GitError, ResultFileError, UserError) as error:
        typer.echo(f"asv_benches: {error}", err=True)
        raise typer.Exit(2) from None
    finally:
        log.flush()


if __name__ == "__main__":
    app(prog_name="python -m asv_benches")
