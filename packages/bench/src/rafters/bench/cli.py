"""The `rafters` command. Each subcommand imports what it needs, so `report` never loads torch."""

import contextlib
import math
import os
import random
import signal
import tempfile
import traceback
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from rafters.bench import files, results, suites, tables
from rafters.bench.commits import GitError
from rafters.bench.drawing import MAX_DRAWS
from rafters.bench.gate import run as gating
from rafters.bench.workload import FIRST_CALL, HOST, Device, Series, is_baseline

app = typer.Typer(
    help="GPU kernels for PyTorch: see what is usable here, and measure it.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _at_home(path: Path | None) -> Path | None:
    """A shell leaves the `~` of `--json=~/run.json` as it is."""
    return path and Path(os.path.expanduser(path))


PlotFolder = Annotated[
    Path | None,
    typer.Option(
        "--plot", metavar="DIR", callback=_at_home, help="Write SVG plots to this folder."
    ),
]
JsonFile = Annotated[
    Path | None, typer.Option(metavar="FILE", callback=_at_home, help="Save the run here.")
]
Filter = Annotated[
    str, typer.Option("--filter", metavar="TEXT", help="Only workloads whose name holds this.")
]
_QUICK_SAMPLES = 5
_PIPE_WIDTH = 120
_DAY_SECONDS = 86_400


@app.command()
def info(
    require_baselines: Annotated[
        bool, typer.Option("--require-baselines", help="Exit with 1 if a locked one is missing.")
    ] = False,
) -> None:
    """Show the GPU, versions, the cache folder, and which backends and baselines are usable.

    Compiles a tiny kernel, and exits with 1 if that fails.
    """
    from rafters.bench import info
    from rafters.bench.baselines import BASELINES, INSTALL_COMMAND, why_unready

    for table in info.tables():
        _console().print(table.to_rich())
    faults = [f"{name} kernels fail: {why}" for name, why in info.kernel_faults().items() if why]
    missing = [name for name, kind in BASELINES.items() if kind.is_locked and why_unready(name)]
    if require_baselines and missing:
        faults.append(f"these baselines are missing: {', '.join(missing)}. Run `{INSTALL_COMMAND}`")
    if faults:
        _fail("\n".join(faults), code=1)


@app.command()
def bench(
    suite: Annotated[
        list[str] | None, typer.Argument(help=f"Any of: {', '.join(suites.SUITES)}. Default: all.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Fewer workloads and samples.")] = False,
    containing: Filter = "",
    json: JsonFile = None,
    plot: PlotFolder = None,
    draw: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=MAX_DRAWS, help="N random calls, instead of the workloads."
        ),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="S", help="Of the draws. Default: a new one.")
    ] = None,
) -> None:
    """Check and time our kernels and the baselines. Exits with 1 if one of ours is wrong."""
    from rafters.bench import baselines, environment, runner

    device = environment.default_device()
    chosen = _chosen(suite or [], device, quick, containing, draw, seed)
    if json:
        _require_file(json)
    if plot:
        _require_writable(plot)
    # The CPU set has no use for these baselines, but the same command on a GPU would.
    on_gpu = chosen if draw or device == "cuda" else suites.select(suite or (), "cuda")
    warnings = baselines.warnings_for(name for s in on_gpu for name in s.implementations)
    _warn(warnings)
    if device == "cpu":
        _console().print("No NVIDIA GPU found: timing the PyTorch backend on small CPU shapes.")

    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
    )
    # A thread that redraws the bar would take the GIL from the loops that are being timed.
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False) as progress:
        task = progress.add_task("", total=sum(len(s.workloads) for s in chosen), completed=-1)
        run = runner.measure(
            chosen,
            _QUICK_SAMPLES if quick else runner.SAMPLES,
            lambda name: progress.update(task, advance=1, description=name, refresh=True),
        )
        progress.update(task, advance=1, description="done")
    unsaved = _save(run, json) if json else []
    _show(run)
    unsaved += _plot(run, plot) if plot else []
    _warn(warnings)  # again, since the tables have pushed them off the screen
    if problems := run.faults() + unsaved:
        _fail("\n".join(problems), code=2 if unsaved else 1)


@app.command()
def first_call(containing: Filter = "", json: JsonFile = None) -> None:
    """Time each operator's first call: compiling (JIT), precompiled (AOT), and the rivals'."""
    from rafters.bench import environment
    from rafters.bench.host import first_call
    from rafters.bench.host.calls import SMALL_CALLS

    if not any(containing in operator for operator in SMALL_CALLS):
        _fail(f"--filter {containing!r} matches none of {', '.join(SMALL_CALLS)}")
    if not environment.gpu():
        _fail("first calls need an NVIDIA GPU")
    if json:
        _require_file(json)
    run = first_call.measure(containing)
    unsaved = _save(run, json) if json else []
    _show(run)
    if problems := run.faults() + unsaved:
        _fail("\n".join(problems), code=2 if unsaved else 1)


@app.command()
def report(
    file: Annotated[Path, typer.Argument(help="A run saved by `rafters bench --json`.")],
    plot: PlotFolder = None,
) -> None:
    """Show the tables and plots of a saved run. Needs no GPU."""
    try:
        run = results.load(file)
    except results.ResultFileError as error:
        _fail(str(error))
    if plot:
        _require_writable(plot)
    _show(run)
    if plot and (problems := _plot(run, plot)):
        _fail(problems[0])


@app.command()
def natten(
    api: Annotated[
        str | None, typer.Argument(help="The release that the code is for: 0.14, 0.17 or 0.21.")
    ] = None,
    off: Annotated[bool, typer.Option("--off", help="Undo it.")] = False,
    path: Annotated[
        bool, typer.Option("--path", help="Change nothing, and print a folder for PYTHONPATH.")
    ] = False,
    hub_kernel: Annotated[
        bool, typer.Option("--hub-kernel", help="Likewise, print an entry for LOCAL_KERNELS.")
    ] = False,
) -> None:
    """Make `import natten` find rafters, in every process of this Python environment.

    Without arguments, it tells whether that is so. An installed NATTEN is left as it is.
    """
    from rafters.attention.compat import install

    if off + hub_kernel + bool(api) > 1 or (path and not api):
        _fail("give an API, with or without --path; or --off; or --hub-kernel")
    if hub_kernel:
        return typer.echo(f"shi-labs/natten={install.SITE / 'hub_kernel'}")
    file = install.path_file()
    try:
        if api and path:
            return typer.echo(install.folder_of(api))
        if api:
            file.write_text(install.path_file_text(api))
        elif off:
            file.unlink(missing_ok=True)
        text = file.read_text() if file.exists() else ""
    except ValueError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"cannot use {file}: {error.strerror}. With --path, nothing need be written")
    versions = {install.path_file_text(known): v for known, v in install.VERSIONS.items()}
    if text in versions:
        return typer.echo(f"natten is rafters, as NATTEN {versions[text]}, through {file}")
    return typer.echo(f"{file} is another rafters'" if text else "natten is not redirected")


@app.command()
def kernel(
    code: Annotated[str, typer.Argument(help='Python, such as "softmax(randn(64, 4096))".')],
    gpu: Annotated[
        str, typer.Option(help="One that `info` lists. Default: this one, or an H100.")
    ] = "",
    sass: Annotated[bool, typer.Option("--sass", help="Print the machine code too.")] = False,
) -> None:
    """Show the kernels that a call launches, with their registers and spills. Needs no GPU."""
    from rafters.bench import environment, kernels
    from rafters.core.device import GPUS

    if gpu and gpu not in GPUS:
        _fail(f"--gpu {gpu!r} is unknown; use one of {', '.join(GPUS)}")
    try:
        for text in kernels.report(code, GPUS.get(gpu) or environment.gpu() or GPUS["H100"], sass):
            typer.echo(text)
    except Exception as error:  # the user's code may raise anything
        _fail(f"{code!r} failed: {type(error).__name__}: {error}")


@app.command()
def tune(
    suite: Annotated[str, typer.Argument(help=f"One of: {', '.join(suites.SUITES)}.")],
    containing: Filter = "",
    constant: Annotated[str, typer.Option(help="Only constants whose name holds this.")] = "",
    draw: Annotated[int | None, typer.Option(min=1, max=MAX_DRAWS, help="Random calls.")] = None,
) -> None:
    """Search this GPU's tuning record for faster values. It prints them, and edits no file."""
    from rafters.bench import environment, tune

    gpu = environment.gpu() or _fail("tuning needs an NVIDIA GPU")
    line = None
    for line in tune.refit(_chosen([suite], "cuda", False, containing, draw, None), gpu, constant):
        typer.echo(line)
    if line is None:
        _fail("no such constant changes the plan of any of these workloads")


@app.command()
def gate(
    base: Annotated[str, typer.Argument(help="The commit to compare with, such as main.")],
    head: Annotated[str, typer.Argument(help="The commit to judge.")],
    suite: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Default: those that the change can affect."),
    ] = None,
    containing: Filter = "",
    factor: Annotated[
        float, typer.Option(help="A case fails above this ratio of head to base.")
    ] = gating.Options.factor,
    cpu: Annotated[bool, typer.Option("--cpu", help="Gate the small CPU set.")] = False,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="After this, a case counts as hung.")
    ] = gating.Options.timeout,
) -> None:
    """Compare two commits' speed. Exits with 1 on a regression, and 2 if it could not measure."""
    if not 1 < factor < math.inf:
        _fail(f"--factor {factor} must be above 1; 1.1 allows 10% more time")
    if not 0 < timeout <= _DAY_SECONDS:
        _fail(f"--timeout {timeout} must be above 0 and at most {_DAY_SECONDS}")
    options = gating.Options(suite or (), containing, factor, "cpu" if cpu else "cuda", timeout)
    try:
        with _ending_as_interrupt():
            result = gating.gate(base, head, options, lambda step: typer.echo(step, err=True))
    except (gating.GateError, GitError, OSError) as error:
        _fail(f"could not measure: {error}")
    except KeyboardInterrupt:
        _fail("could not measure: interrupted; nothing was changed")
    except Exception:  # Python's own exit code, 1, would read as a regression
        _fail(f"could not measure:\n{traceback.format_exc()}")
    typer.echo(result.to_markdown())
    raise typer.Exit(int(result.verdict))


@contextlib.contextmanager
def _ending_as_interrupt() -> Iterator[None]:
    """A cancelled CI job and a closed terminal get the same cleanup as Ctrl-C."""
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _chosen(
    names: list[str],
    device: Device,
    quick: bool,
    containing: str,
    draw: int | None,
    seed: int | None,
) -> list[Series]:
    if draw:
        seed = random.randrange(1_000_000) if seed is None else seed
        select = partial(suites.draw, names, device, draw, seed)
    elif seed is None:
        select = partial(suites.select, names, device, quick=quick)
    else:
        _fail("--seed goes with --draw; the listed workloads have a fixed one")
    try:
        chosen = select(containing=containing)
    except ValueError as error:
        _fail(str(error))
    if not chosen:
        offered = "\n  ".join(s.name_of(w) for s in select() for w in s.workloads)
        _fail(f"--filter {containing!r} matches none of these workloads:\n  {offered}")
    return chosen


def _save(run: results.Run, file: Path) -> list[str]:
    """Returns what went wrong. A run that took minutes gets a second chance elsewhere."""
    try:
        results.save(run, file)
        return []
    except OSError as error:
        problem = f"cannot write to {file}: {error.strerror}"
    with contextlib.suppress(OSError):
        spare = Path(tempfile.mkdtemp(prefix="rafters-"), "run.json")
        results.save(run, spare)
        problem += f". The run is in {spare}"
    return [problem]


def _plot(run: results.Run, folder: Path) -> list[str]:
    """Returns what went wrong."""
    from rafters.bench.plots import save_plots

    try:
        paths = save_plots(run, folder)
    except OSError as error:
        return [f"cannot write to {error.filename or folder}: {error.strerror}"]
    for path in paths:
        _console().print(f"wrote {path}")
    return []


def _show(run: results.Run) -> None:
    console = _console()
    console.print(f"{run.device}, {run.created}")
    console.print(", ".join(f"{name} {version}" for name, version in run.versions.items()), "\n")
    for series in run.series:
        for table in _tables_of(series):
            if table.rows:
                console.print(table.to_rich())
        for line in tables.remarks(series):
            console.print(line)
        console.print()
    if any(series.suite != FIRST_CALL and series.name != HOST for series in run.series):
        console.print(
            "ceiling: share of the copy or read rate. vs best: speedup over the best rival."
        )
        console.print("extra MiB: peak memory beyond the inputs and the results.")
    drawn = [series for series in run.series if series.seed is not None]
    rivalled = [series for series in drawn if any(map(is_baseline, series.implementations))]
    for table in tables.drawn(rivalled), tables.choices([x for x in drawn if x not in rivalled]):
        if table.rows:
            console.print("", table.to_rich())


def _tables_of(series: results.SeriesResult) -> list[tables.Table]:
    if series.suite == FIRST_CALL:
        return [tables.first_calls(series)]
    if series.name == HOST:
        return [tables.eager(series)]
    return [tables.detailed(series), tables.eager(series)]


def _require_file(file: Path) -> None:
    if os.path.isdir(file):
        _fail(f"--json {file} is a folder; name a file")
    if not os.path.lexists(file):
        _require_writable(file.parent)
    try:
        files.check_file(file)
    except OSError as error:
        _fail(f"cannot write to {file}: {error.strerror}")


def _require_writable(folder: Path) -> None:
    """Before a long run, not after it."""
    try:
        files.check_folder(folder)
    except OSError as error:
        _fail(f"cannot write to the folder {folder}: {error.strerror}")


def _console() -> Console:
    width = None if Console().is_terminal else _PIPE_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=width)


def _warn(messages: list[str]) -> None:
    for message in messages:
        typer.echo(f"rafters: warning: {message}", err=True)


def _fail(message: str, code: int = 2) -> NoReturn:
    typer.echo(f"rafters: {message}", err=True)
    raise typer.Exit(code)
