"""Stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Passes text through up to the first stop string, holding back what may begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._held = ""

    def push(self, piece: str) -> str:
        if self.found is not None:
            return ""
        text, self._held = self._held + piece, ""
        if hits := [(text.index(s) + len(s), text.index(s), s) for s in self._stops if s in text]:
            _, start, self.found = min(hits)
            return text[:start]
        for start in range(len(text) if self._stops else 0):
            tail = text[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                text, self._held = text[:start], tail
                break
        return text

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text
