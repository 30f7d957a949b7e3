"""Generated tokens as text, cut at the first stop string."""

from kimi_k3_vl.runner.request import SamplingParams
from kimi_k3_vl.stops import StopStrings
from kimi_k3_vl.tokenizer import Tokenizer


class TextStream:
    def __init__(self, tokenizer: Tokenizer, params: SamplingParams) -> None:
        self.stops = StopStrings(params.stop)
        self._tokenizer, self._decoder, self._params = tokenizer, tokenizer.stream(), params

    def push(self, token: int, may_stop: bool) -> str:
        if self._params.skip_special_tokens and self._tokenizer.is_control(token):
            return ""
        text = self._decoder.push(token)
        if may_stop:
            text = self.stops.push(text)
        if self.stops.found and self._params.include_stop_str_in_output:
            text += self.stops.found
        return text

    def flush(self) -> str:
        return self.stops.flush() + self._decoder.flush()
