"""Sends rows in batches that fit an export's limits, and takes the replies apart."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, Never, TypeGuard, TypeVar, cast

from tfexport.client import arguments
from tfexport.client.results import text_of
from tfexport.client.transport import Transport
from tfexport.errors import InputError, RowError, ServerError
from tfexport.format import payloads
from tfexport.format.payloads import Tensors
from tfexport.format.signature_record import Signature

Result = TypeVar("Result")
# What may stand in the place of a row's result: `RowError` where errors are returned, and `Never`
# where they are raised.
Failure = TypeVar("Failure", covariant=True)
_TOO_LARGE_CODES = b"request_too_large", b"output_too_large"
# All of a document goes through the model, and a batch of them has one timeout.
_DOCUMENT_BATCH_BYTES = 2**15


def is_error(result: object) -> TypeGuard[RowError]:
    return isinstance(result, RowError)


@dataclass(frozen=True)
class Sender(Generic[Failure]):
    """This sends any number of rows to a signature in batches, and gives one result a row."""

    transport: Transport
    # The model's address or folder, which errors name.
    target: str
    batch_size: int
    # Whether a bad row's error takes the place of its result, or is raised.
    returns_errors: bool

    @property
    def strict(self) -> "Sender[Never]":
        """This is a copy that raises a bad row's error."""
        return cast("Sender[Never]", replace(self, returns_errors=False))

    @property
    def lenient(self) -> "Sender[RowError]":
        """This is a copy that returns a bad row's error."""
        return cast("Sender[RowError]", replace(self, returns_errors=True))

    def failed(self, row: int, message: str) -> Failure:
        """Returns the row's `RowError`, or raises it unless `returns_errors` is set."""
        if not self.returns_errors:
            raise RowError(row, message) from None
        return cast(Failure, RowError(row, message))

    def each(
        self,
        parse_row: Callable[[Tensors], Result],
        signature: str | Signature,
        rows: Any,
        /,
        **options: Any,
    ) -> list[Result | Failure]:
        """Checks `rows` and `options`, sends them, and returns `parse_row` of each row.

        `parse_row` gets a row's inputs and outputs by name, without the rows axis. An output hides
        an input of the same name.
        """
        record = payloads.record_of(signature)
        rows, sizes = arguments.first_input(record, rows)
        columns = arguments.per_row(record, options, len(rows))
        pairs = columns.get("text_pair", [""] * len(rows))

        def request_for(batch: slice) -> Tensors:
            batch_options = {name: column[batch] for name, column in columns.items()}
            return payloads.request(record, rows[batch], **batch_options)

        sizes = [size + len(pair) for size, pair in zip(sizes, pairs, strict=True)]
        return self.send(parse_row, record.name, sizes, request_for)

    def send(
        self,
        parse_row: Callable[[Tensors], Result],
        signature: str,
        sizes: list[int],
        request_for: Callable[[slice], Tensors],
    ) -> list[Result | Failure]:
        """Does what `each` does, for a caller that builds its own requests.

        `sizes` has the size of each row, and `request_for` makes the tensors, `[rows, ...]`, of a
        slice of the rows.
        """
        results: list[Result | Failure] = []
        for request, outputs in self.replies(signature, sizes, request_for):
            reply = request | outputs
            for index, error in enumerate(reply["error"]):
                row = {name: values[index] for name, values in reply.items()}
                if error:
                    results.append(self.failed(len(results), text_of(error)))
                else:
                    results.append(parse_row(row))
        return results

    def replies(
        self, signature: str, sizes: list[int], request_for: Callable[[slice], Tensors]
    ) -> Iterator[tuple[Tensors, Tensors]]:
        """Yields each batch's request and reply in order, with tensors of `[rows, ...]`.

        A batch that is too large for the export is sent again in halves.
        """
        is_document = signature.endswith("_document")
        max_bytes = _DOCUMENT_BATCH_BYTES if is_document else payloads.BATCH_BYTES
        # This is a stack, with the next batch last.
        waiting = list(payloads.batches(sizes, self.batch_size, max_bytes))[::-1]
        while waiting:
            batch = waiting.pop()
            request = request_for(batch)
            reply = self._call(signature, request)
            middle = (batch.start + batch.stop) // 2
            can_split = middle > batch.start
            if can_split and any(bytes(e).startswith(_TOO_LARGE_CODES) for e in reply["error"]):
                waiting += [slice(middle, batch.stop), slice(batch.start, middle)]
            else:
                yield request, reply

    def _call(self, signature: str, request: Tensors) -> Tensors:
        """Returns the reply to one batch. The tensors of both are `[rows, ...]`."""
        try:
            reply = self.transport.call(signature, request)
        except ServerError as error:
            refused = error.code in ("FAILED_PRECONDITION", "INVALID_ARGUMENT")
            if refused and signature not in self.transport.signatures():
                raise self.missing_signature_error(signature) from None
            raise
        if "error" not in reply:
            raise InputError(f"{self.target} is not a model that tfexport wrote.")
        return reply

    def missing_signature_error(self, signature: str) -> InputError:
        """Returns the error to raise for a signature that the model does not have."""
        known = ", ".join(self.transport.signatures())
        return InputError(f"{self.target} has no signature {signature}. It has {known}.")
