"""The limits on compiling one request's schemas, and the error that refuses a schema."""

import time

from kimi_k3_vl.errors import GenerationError, RequestError

MAX_SCHEMA_BYTES = 2 << 20
MAX_PROPERTIES = 5000
MAX_SECONDS = 5.0
MAX_GRAMMAR_BYTES = 4 << 20
MAX_PRODUCTIONS = 20_000  # llguidance numbers its symbols with 16 bits.
MAX_CHOICES = 2048  # An Earley row costs time quadratic in its alternatives.

_FIRST_SECONDS = 1.0
_SECONDS_A_BYTE = 1e-5
_SLICE_SECONDS = 2e-4


class SchemaError(RequestError, GenerationError):
    """A schema is malformed, unsatisfiable, past a limit, or beyond what a grammar can enforce.

    The fault is the client's even if it shows during a reply. A server logs the cause, so only the
    detail and the JSON pointer may quote the schema.
    """

    def __init__(self, cause: str, detail: str = "", pointer: str = "") -> None:
        place = f"at {pointer}, " if pointer else ""
        super().__init__(f"{place}{cause}: {detail}" if detail else place + cause, cause=cause)


class Budget:
    """The CPU time and the grammar text that the calling thread may still spend."""

    def __init__(self) -> None:
        self._start, self._seconds = time.thread_time(), _FIRST_SECONDS
        self._slice_end = 0.0
        self._bytes = 0

    def grant(self, input_bytes: int) -> None:
        self._seconds = min(self._seconds + input_bytes * _SECONDS_A_BYTE, MAX_SECONDS)

    def spend(self, grammar_bytes: int = 0) -> None:
        """Every loop whose length a client can multiply calls this."""
        self._bytes += grammar_bytes
        if self._bytes > MAX_GRAMMAR_BYTES:
            raise SchemaError(f"the grammar is larger than the limit of {MAX_GRAMMAR_BYTES} bytes")
        if time.monotonic() < self._slice_end:
            return
        if time.thread_time() - self._start > self._seconds:
            raise SchemaError(f"compiling takes more than its limit of {self._seconds:.1f} s")
        # Sleeping hands over the GIL, for which the engine would wait 5 ms after each torch call.
        time.sleep(0)
        self._slice_end = time.monotonic() + _SLICE_SECONDS
