"""How well drafts are doing: counts for reports, and when a request should stop drafting."""

from dataclasses import dataclass, field

_WINDOW = 16  # A request is judged on this many cycles.
_BACK_OFF = 256  # It then goes this many tokens without drafts, so useless ones cost a few percent.


@dataclass
class Acceptance:
    """A cycle is one request's drafts, verified. Its last token counts as the target's own."""

    cycles: int = 0
    accepted: int = 0
    rejected: int = 0

    @property
    def length(self) -> float:
        """Tokens a cycle."""
        return 1 + self.accepted / max(1, self.cycles)

    def count(self, drafts: int, tokens: int) -> None:
        self.accepted += tokens - 1
        self.rejected += drafts + 1 - tokens
        self.cycles += 1

    def __str__(self) -> str:
        return (
            f"acceptance length {self.length:.2f} over {self.cycles} cycles; "
            f"{self.accepted} of {self.accepted + self.rejected} drafts accepted"
        )


@dataclass
class AcceptanceWindow:
    """One request's recent cycles. After a poor window it backs off, and then tries again."""

    resumes_at: int = 0  # It drafts again from this length on.
    recent: Acceptance = field(default_factory=Acceptance)

    def count(self, drafts: int, tokens: int, length: int, threshold: float) -> None:
        self.recent.count(drafts, tokens)
        if self.recent.cycles == _WINDOW:
            self.resumes_at = length + _BACK_OFF if self.recent.length < threshold else 0
            self.recent = Acceptance()
