"""Defines `tfexport versions`, which lists, retires and deletes an export's versions."""

import shlex
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tfexport.cli.terminal import Json, Verbose, say, say_json, working
from tfexport.errors import InputError
from tfexport.format import retirement, versions
from tfexport.format.manifest import Manifest
from tfexport.progress import log


def run(
    out: Annotated[Path, Argument(help="The folder that holds the numbered versions.")],
    retire: Annotated[
        int | None, Option(metavar="N", help="Hide version N from servers, which then roll back.")
    ] = None,
    restore: Annotated[
        int | None, Option(metavar="N", help="Bring back version N, which --retire hid.")
    ] = None,
    keep: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="Delete every version, retired or not, that is older than the newest N in "
            "service.",
        ),
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """List an export's versions, roll back, or delete old ones."""
    with working(verbose):
        if not versions.retired(out) and versions.find_version(out) == out:
            raise InputError(f"{out} is one version. Give the folder that holds it, {out.parent}.")
        if restore is not None:
            retirement.restore(out, restore)
            log.info("Restored version %d", restore)
        if retire is not None:
            retirement.retire(out, retire)
            undo = shlex.join(["tfexport", "versions", str(out), "--restore", str(retire)])
            log.info("Retired version %d. To undo that: %s", retire, undo)
        if keep is not None:
            for number in retirement.prune(out, keep):
                log.info("Deleted version %d", number)
        live = versions.versions(out)
        states = dict.fromkeys(live, "older")
        if live:
            states[max(live)] = "newest"
        folders = sorted((versions.retired(out) | live).items())
        rows = [_row(number, folder, states.get(number, "retired")) for number, folder in folders]
    if as_json:
        say_json(rows)
        return
    say(f"{'Version':>7}  {'State':<7}  {'Written':<16}  {'MB':>7}  Source", "bold")
    for row in rows:
        written = datetime.fromisoformat(row["written"]).strftime("%Y-%m-%d %H:%M")
        megabytes = row["bytes"] / 1e6
        source = row["source"] or "no readable manifest"
        say(f"{row['version']:>7}  {row['state']:<7}  {written}  {megabytes:>7,.0f}  {source}")


def _row(number: int, folder: Path, state: str) -> dict[str, Any]:
    """Describes one version, as `--json` prints it."""
    written = datetime.fromtimestamp(folder.stat().st_mtime).astimezone()
    row = {
        "version": number,
        "state": state,
        "path": folder,
        "written": written.isoformat(timespec="seconds"),
        "bytes": sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()),
        "source": None,
        "signatures": None,
    }
    with suppress(InputError):
        manifest = Manifest.read(folder)
        row |= {"source": manifest.source.used, "signatures": manifest.signatures}
    return row
