"""Builds `info`, which gives the manifest to a client that has only a server's address."""

import shutil
import tempfile
import weakref
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfexport.errors import VerificationError
from tfexport.exporting.signatures.base import SignatureBuilder
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.row_errors import Outputs, RowErrors
from tfexport.format.manifest import FILE_NAME, Manifest
from tfexport.sources.references.parity import ask


class _UnnamedFileInitializer(tf.lookup.TextFileInitializer):
    """Fills a table with a file's lines."""

    # Without this, the table would be named for the file's path on the exporting machine.
    _shared_name = ""


class InfoBuilder(SignatureBuilder):
    """Builds `info`.

    The manifest is read at load, not built in, since it holds the result of verification.
    """

    signatures = ("info",)

    def supported_signatures(self) -> Sequence[str]:
        return self.signatures if self.plan.is_rebuilt or self.bundle.user_model else ()

    @cached_property
    def _table(self) -> tf.lookup.StaticHashTable:
        """This table holds the manifest's JSON, which is one line, under the key 0."""
        # The file must last until the SavedModel has copied it.
        scratch = Path(tempfile.mkdtemp())
        weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        file = scratch / FILE_NAME
        file.write_text("{}\n")
        index = tf.lookup.TextFileIndex
        lines = _UnnamedFileInitializer(
            str(file), tf.int64, index.LINE_NUMBER, tf.string, index.WHOLE_LINE
        )
        return tf.lookup.StaticHashTable(lines, "")

    def resources(self) -> Sequence[Any]:
        return [self._table]

    def info(self, text: tf.Tensor) -> Outputs:
        """Returns the JSON as `manifest` `[rows]`, whatever `text` `[rows]` holds."""
        errors = RowErrors(text, self.limits)
        manifest = self._table.lookup(tf.constant(0, tf.int64))
        size = errors.checked_width(tf.strings.length(manifest))
        return errors.reply(manifest=tf.fill([errors.rows], tf.strings.substr(manifest, 0, size)))

    @staticmethod
    def check_info(run: CheckRun) -> None:
        (reply,) = ask(run.served, "info", [""])["manifest"]
        served = Manifest.from_json(reply, "the served model")
        if served != run.manifest:
            raise VerificationError(
                f"info gives another manifest than this version's: that of {served.name} with "
                f"match {served.match}. If the server has just changed versions, verify again."
            )
