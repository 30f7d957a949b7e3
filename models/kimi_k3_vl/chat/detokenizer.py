"""Incremental detokenization of a plain completion."""

from collections.abc import Sequence

from kimi_k3_vl.chat.stops import StopStrings
from kimi_k3_vl.chat.tokenizer import Tokenizer


class Detokenizer:
    """Turns tokens into text as they arrive, up to the first stop string."""

    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str], skip_control: bool, include_stop: bool
    ) -> None:
        self.stops = StopStrings(stop)
        self._tokenizer, self._decoder = tokenizer, tokenizer.stream()
        self._skip_control, self._include_stop = skip_control, include_stop

    def push(self, token: int, may_stop: bool) -> str:
        if self._skip_control and self._tokenizer.is_control(token):
            return ""
        text = self._decoder.push(token)
        if may_stop:
            text = self.stops.push(text)
        if self.stops.found and self._include_stop:
            text += self.stops.found
        return text

    def flush(self) -> str:
        return self.stops.flush() + self._decoder.flush()
