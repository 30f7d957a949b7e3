"""Ends a reply's reasoning after a budget of tokens (budget forcing)."""

import copy

import numpy as np

from kimi_k3_vl.chat.grammar.constraint import Constraint
from kimi_k3_vl.chat.markup import Markup
from kimi_k3_vl.chat.tokenizer import Tokenizer


class ThinkingBudget:
    """Forces the closing tag once the budget is spent, and otherwise defers to the grammar."""

    def __init__(
        self, budget: int, tokenizer: Tokenizer, vocab_size: int, grammar: Constraint | None
    ) -> None:
        markup = Markup.of(tokenizer)
        self._left, self._vocab_size, self._grammar = budget, vocab_size, grammar
        self._tag_starts = markup.open, markup.close
        self._closing = (markup.close, *tokenizer.encode("think", allow_control=False), markup.sep)

    def fork(self) -> "ThinkingBudget":
        other = copy.copy(self)
        other._grammar = self._grammar.fork() if self._grammar else None
        return other

    def allowed(self) -> np.ndarray:
        """bool [vocabulary]."""
        if self._closing and not self._left:
            return np.arange(self._vocab_size) == self._closing[0]
        return self._grammar.allowed() if self._grammar else np.ones(self._vocab_size, bool)

    def advance(self, token: int) -> None:
        if not self._left:
            self._closing = self._closing[1:]
        elif token in self._tag_starts:  # The model has left its reasoning within the budget.
            self._left, self._closing = 0, ()
        else:
            self._left -= 1
        if self._grammar:
            self._grammar.advance(token)
