"""Defines `tfexport export`. Its flags are the fields of `ExportOptions`."""

import csv
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option

import tfexport
from tfexport.cli import summary
from tfexport.cli.terminal import Json, Verbose, working
from tfexport.format.export_options import NAMES, ExportOptions, Flag

_FIELDS = signature(ExportOptions).parameters


def run(
    source: Annotated[
        str,
        Argument(
            help="The model to export: a KerasHub preset's name, hf://…, kaggle://…, a Hugging "
            "Face id such as org/model, a folder or a .keras file."
        ),
    ],
    out: Annotated[
        Path,
        Argument(
            help="The folder that TF-Serving takes as the model's base path. The first export "
            "goes to OUT/1/, the next to OUT/2/, and so on."
        ),
    ],
    *,
    as_json: Json = False,
    verbose: Verbose = False,
    **options: Any,
) -> None:
    """Write SOURCE as a verified SavedModel under OUT."""
    for name, value in options.items():
        _, flag = get_args(_FIELDS[name].annotation)
        if flag.metavar == NAMES and value is not None:
            options[name] = _names(value)
    with working(verbose):
        report = tfexport.export(source, out, **options)
    assert report.manifest.verification
    summary.print_report(report, as_json, sampled=report.manifest.verification.corpus.sampled)
    if not as_json:
        summary.print_written(report)


def _names(listed: str) -> list[str]:
    """Reads names that are written as CSV, or one a line."""
    rows = csv.reader(listed.splitlines(), skipinitialspace=True)
    return [name.strip() for row in rows for name in row]


def _typer_parameter(field: Parameter) -> Parameter:
    """Returns a field of `ExportOptions` as a parameter that Typer makes a flag of."""
    flag: Flag
    python_type, flag = get_args(field.annotation)
    # Typer would give a switch that is off by default a needless --no- form too.
    names = [f"--{field.name.replace('_', '-')}"] if field.default is False else []
    option = Option(
        *names,
        help=flag.help,
        metavar=flag.metavar,
        show_default=True if flag.default is None else str(flag.default),
        rich_help_panel=flag.panel,
    )
    return field.replace(annotation=Annotated[flag.type or python_type, option])


def _show_the_options_to_typer() -> None:
    """Replaces `**options` in the signature of `run`, from which Typer reads the flags."""
    source, out, as_json, verbose, _ = signature(run).parameters.values()
    parameters = [source, out, *map(_typer_parameter, _FIELDS.values()), as_json, verbose]
    run.__signature__ = signature(run).replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


_show_the_options_to_typer()
