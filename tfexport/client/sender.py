"""Sends rows in batches that fit an export's limits, and takes the replies apart."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeGuard, TypeVar

from tfexport.client import arguments
from tfexport.client.results import text_of
from tfexport.client.transport import Transport
from tfexport.errors import InputError, RowError, ServerError
from tfexport.format import signatures as contract
from tfexport.format.signature_record import Signature
from tfexport.format.signatures import Tensors

Result = TypeVar("Result")
_TOO_LARGE = b"request_too_large", b"output_too_large"
# All of a document goes through the model, and a batch of them has one timeout.
_DOCUMENT_BYTES = 2**15


def is_error(result: object) -> TypeGuard[RowError]:
    return isinstance(result, RowError)


@dataclass(frozen=True)
class Sender:
    transport: Transport
    target: str
    batch_size: int
    # Whether a bad row's error takes the place of its result, or is raised.
    returns_errors: bool

    @property
    def strict(self) -> "Sender":
        return replace(self, returns_errors=False)

    def failed(self, row: int, message: str) -> Any:
        if not self.returns_errors:
            raise RowError(row, message) from None
        return RowError(row, message)

    def each(
        self,
        result: Callable[[Tensors], Result],
        signature: str | Signature,
        rows: Any,
        /,
        **options: Any,
    ) -> list[Result | Any]:
        """`result` gets each row's outputs, over its inputs."""
        record = contract.record_of(signature)
        rows, sizes = arguments.first_input(record, rows)
        columns = arguments.per_row(record, options, len(rows))
        pairs = columns.get("text_pair", [""] * len(rows))

        def request(part: slice) -> Tensors:
            own = {name: column[part] for name, column in columns.items()}
            return contract.request(record, rows[part], **own)

        sizes = [size + len(pair) for size, pair in zip(sizes, pairs, strict=True)]
        return self.send(result, record.name, sizes, request)

    def send(
        self,
        result: Callable[[Tensors], Result],
        signature: str,
        sizes: list[int],
        request_for: Callable[[slice], Tensors],
    ) -> list[Result]:
        results: list[Result] = []
        for request, outputs in self.replies(signature, sizes, request_for):
            reply = request | outputs
            for index, error in enumerate(reply["error"]):
                row = {name: values[index] for name, values in reply.items()}
                results.append(self.failed(len(results), text_of(error)) if error else result(row))
        return results

    def replies(
        self, signature: str, sizes: list[int], request_for: Callable[[slice], Tensors]
    ) -> Iterator[tuple[Tensors, Tensors]]:
        """Each request with its reply. One too large for the export is sent again in halves."""
        area = _DOCUMENT_BYTES if signature.endswith("_document") else contract.BATCH_BYTES
        waiting = list(contract.batches(sizes, self.batch_size, area))[::-1]
        while waiting:
            request = request_for(part := waiting.pop())
            reply = self._call(signature, request)
            middle = (part.start + part.stop) // 2
            if middle > part.start and any(bytes(e).startswith(_TOO_LARGE) for e in reply["error"]):
                waiting += slice(middle, part.stop), slice(part.start, middle)
            else:
                yield request, reply

    def _call(self, signature: str, request: Tensors) -> Tensors:
        try:
            reply = self.transport.call(signature, request)
        except ServerError as error:
            refused = error.code in ("FAILED_PRECONDITION", "INVALID_ARGUMENT")
            if refused and signature not in self.transport.signatures():
                raise self.lacking(signature) from None
            raise
        if "error" not in reply:
            raise InputError(f"{self.target} is not a model that tfexport wrote.")
        return reply

    def lacking(self, signature: str) -> InputError:
        known = ", ".join(self.transport.signatures())
        return InputError(f"{self.target} has no signature {signature}. It has {known}.")
