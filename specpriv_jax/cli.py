"""The `specpriv` command. JAX is imported only once a command runs, so `--help` is instant."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import specpriv_jax
from specpriv_jax.console import say
from specpriv_jax.errors import SpecprivError
from specpriv_jax.settings.sources import read_flags

app = typer.Typer(
    help="Upload only what a task needs from an image, and measure what still leaks.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
Task = Annotated[str | None, typer.Option(help="The label that the task model predicts.")]
Release = Annotated[str | None, typer.Option(help="Defaults to the run's own choice.")]
Seed = Annotated[int | None, typer.Option(help="Seeds every phase.")]


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="The run's folder.")] = Path("runs/demo"),
    seed: Seed = None,
) -> None:
    """Train and evaluate on built-in sprites: send the x position, hide the rest."""
    _configure()
    specpriv_jax.train("sprites", out, task="x_position", seed=seed)
    _print_report(specpriv_jax.evaluate(out, task="x_position"))


@app.command()
def train(
    config: Annotated[str, typer.Argument(help="A preset's name or a YAML file.")],
    out: Annotated[Path, typer.Option(help="The run's folder.")],
    data: Annotated[str | None, typer.Option(help="A path, or tfds:NAME.")] = None,
    task: Task = None,
    task_model: Annotated[
        Path | None, typer.Option(help="Your own classifier, as an ONNX file.")
    ] = None,
    from_run: Annotated[
        Path | None, typer.Option("--from", help="A run to copy still-valid phases from.")
    ] = None,
    seed: Seed = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Overrides a setting.")
    ] = None,
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Join the other processes of a Slurm or TPU job.")
    ] = False,
    coordinator: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Where process 0 listens for the others."),
    ] = None,
    processes: Annotated[int | None, typer.Option(min=1, help="How many train together.")] = None,
    process_id: Annotated[int | None, typer.Option(min=0, help="Which one this is.")] = None,
) -> None:
    """Train the phases that a run lacks, resuming any that was interrupted."""
    overrides = read_flags(settings or [])
    _configure()
    if distributed or (coordinator, processes, process_id) != (None,) * 3:
        from specpriv_jax.engine import hosts

        hosts.join(coordinator, processes, process_id)
    specpriv_jax.train(
        config,
        out,
        data=data,
        task=task,
        task_model=task_model,
        from_run=from_run,
        seed=seed,
        overrides=overrides,
    )
    say(f"Finished. Next: specpriv evaluate {out}" + (f" --task {task}" if task else ""))


@app.command()
def evaluate(
    run: RunPath,
    task: Task = None,
    data: Annotated[str | None, typer.Option(help="Where the data is now, if it moved.")] = None,
    full: Annotated[
        bool, typer.Option("--full", help="Add the slow parts: baselines and image attackers.")
    ] = False,
    no_images: Annotated[
        bool, typer.Option("--no-images", help="Leave all pictures of the data out of the report.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Measure what the task keeps and what leaks; write report.json and report.html."""
    _configure()
    report = specpriv_jax.evaluate(run, task=task, data=data, full=full, images=not no_images)
    if as_json:
        print(json.dumps(report))
    else:
        _print_report(report)


@app.command()
def protect(
    run: RunPath,
    images: Annotated[list[Path], typer.Argument(help="Image files, or folders of them.")],
    out: Annotated[Path, typer.Option(help="The folder for <stem>.upload and <stem>.png.")],
    task: Task = None,
    release: Release = None,
) -> None:
    """Write each image's upload, and what the server would decode from it."""
    _configure()
    from specpriv_jax.client.finding import find_images
    from specpriv_jax.protecting import protect_files

    files = find_images(images, out)
    loaded = specpriv_jax.load(run, task=task, release=release)
    failures = protect_files(loaded, files, out)
    say(f"Wrote {len(files) - failures} uploads of release {loaded.release} to {out}.")
    if failures:
        raise SpecprivError(f"{failures} of {len(files)} files could not be read.")


@app.command()
def export(
    run: RunPath,
    out: Annotated[Path, typer.Option(help="The folder for client/ and server/.")],
    task: Task = None,
    release: Release = None,
    force: Annotated[
        bool, typer.Option("--force", help="Allow a sample carrier, low accuracy, or replacing.")
    ] = False,
) -> None:
    """Write a release as a client and a server that need neither the run nor its data."""
    _configure()
    specpriv_jax.export(run, out, task=task, release=release, force=force)
    say(f"Wrote {out / 'client'} and {out / 'server'}. Next: specpriv serve {out / 'server'}")


@app.command()
def serve(
    bundle: Annotated[Path, typer.Argument(help="An exported server folder.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    certificate: Annotated[Path | None, typer.Option(help="A PEM chain, for HTTPS.")] = None,
    key: Annotated[Path | None, typer.Option(help="The certificate's private key.")] = None,
) -> None:
    """Answer uploads over HTTP. If SPECPRIV_TOKEN is set, requests must bear it."""
    try:
        from specpriv_jax.deploy import server
    except ModuleNotFoundError as error:
        raise SpecprivError(
            f"Serving needs {error.name}: pip install 'specpriv-jax[serve]'"
        ) from error
    server.serve(bundle, host, port, certificate, key)


@app.command(
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def predict(context: typer.Context) -> None:
    """Encode images here, upload only the result, and print the server's answers."""
    from specpriv_jax.client import command

    raise typer.Exit(command.main(context.args))


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="specpriv")
    except (SpecprivError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


def _configure() -> None:
    from specpriv_jax.engine.devices import configure_process

    configure_process()


def _print_report(report: dict[str, Any]) -> None:
    from specpriv_jax.auditing.summary import as_text

    print(as_text(report))
