"""Defines `tfexport verify`, which checks an export again."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import tfexport
from tfexport.cli import dataset_options as data
from tfexport.cli import summary
from tfexport.cli.terminal import CaCert, Json, Verbose, working
from tfexport.client.address import parse_address

_TIMEOUT_SECONDS = 300


def run(
    out: Annotated[
        Path,
        Argument(
            help="The export to check: the folder of one version, or a folder of numbered "
            "versions, whose newest is checked."
        ),
    ],
    corpus: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="Also compare token ids on this dataset. It may be repeated."),
    ] = None,
    column: data.Column = None,
    encoding: data.Encoding = None,
    delimiter: data.Delimiter = None,
    server: Annotated[
        str | None,
        Option(
            metavar="ADDRESS",
            help="Check the running server at this address, such as grpc://HOST:PORT/NAME.",
        ),
    ] = None,
    gpu: Annotated[
        bool,
        Option("--gpu", help="Allow for the coarser rounding of a --server that runs on a GPU."),
    ] = False,
    ca_cert: CaCert = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Check an export against the reference that is stored with it."""
    with working(verbose), ExitStack() as stack:
        client = None
        if server is not None:
            address = parse_address(server).text
            client = stack.enter_context(
                tfexport.Client(address, timeout=_TIMEOUT_SECONDS, ca_cert=ca_cert)
            )
        report = tfexport.verify(
            out,
            corpus or (),
            client,
            column=column,
            encoding=encoding,
            delimiter=delimiter,
            gpu=gpu,
        )
    summary.print_report(report, as_json, server)
