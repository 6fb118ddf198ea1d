"""Holds what the two protocols of `serve` share: admission, metrics and metadata."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from prometheus_client import CollectorRegistry, Gauge, Histogram
from tensorflow_serving.apis import get_model_metadata_pb2

from tfexport.errors import ServerError
from tfexport.serve.frontend.version_store import VersionStore

MAX_REQUEST_BYTES = 64 * 2**20


class Service:
    """Finds the model for a request, and limits and counts the requests in flight."""

    def __init__(self, stores: Sequence[VersionStore], max_in_flight: int) -> None:
        self.stores = stores
        self.max_in_flight = max_in_flight
        self._slots = threading.BoundedSemaphore(max_in_flight)
        # The metrics have TF-Serving's names and units, so that one dashboard fits both.
        self.metrics = CollectorRegistry()
        # This is a gauge, since the library would add `_total` to the name of a counter.
        self._count = Gauge(
            ":tensorflow:serving:request_count",
            "Predict requests.",
            ["model_name", "status"],
            registry=self.metrics,
        )
        self._latency = Histogram(
            ":tensorflow:serving:request_latency",
            "Microseconds taken by successful requests.",
            ["model_name", "API", "entrypoint"],
            buckets=[100 * 2**power for power in range(20)],
            registry=self.metrics,
        )

    def store(self, spec: Any) -> VersionStore:
        """Returns the store of the model that a `ModelSpec` names.

        For a name that is not served it returns the first, since any store gives the right refusal.
        """
        return next((store for store in self.stores if store.name == spec.name), self.stores[0])

    @contextmanager
    def admitted(self, spec: Any, entrypoint: str) -> Iterator[None]:
        """Holds a slot for one predict request. There is no queue: overload is refused at once."""
        start = time.perf_counter()
        status = "UNAVAILABLE"
        try:
            if not self._slots.acquire(blocking=False):
                message = f"The server is busy with {self.max_in_flight} requests. Try again."
                raise ServerError(status, message)
            try:
                status = "INTERNAL"
                yield
                status = "OK"
            finally:
                self._slots.release()
            latency = self._latency.labels(self.store(spec).name, "Predict", entrypoint)
            latency.observe((time.perf_counter() - start) * 1e6)
        except ServerError as error:
            status = error.code
            raise
        finally:
            self._count.labels(self.store(spec).name, status).inc()

    def metadata(self, spec: Any) -> Any:
        """Returns the `GetModelMetadataResponse` for a `ModelSpec`."""
        number, model = self.store(spec).find(spec)
        reply = get_model_metadata_pb2.GetModelMetadataResponse()
        reply.model_spec.name, reply.model_spec.version.value = spec.name, number
        signatures = get_model_metadata_pb2.SignatureDefMap(signature_def=model.signatures)
        reply.metadata["signature_def"].Pack(signatures)
        return reply
