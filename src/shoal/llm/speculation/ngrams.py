"""Drafts by prompt lookup: what followed the latest tokens where they occurred before."""

from __future__ import annotations

import bisect
import sys
from collections.abc import Sequence

from shoal.llm.speculation.acceptance import AcceptanceRates, Draft

_MATCH_LENGTHS = (2, 3, 4, 6, 10, 20)
_PRIORS = (0.3, 0.45, 0.6, 0.75, 0.87, 0.95)
"""How often a match of each of those lengths holds for another token, until a sequence shows otherwise."""


class NgramLookup:
    """Follows one sequence, and the earlier place in it that best matches its end.

    Every new token shows whether the lookup would have been right, so it learns even while it is not used.
    """

    def __init__(self) -> None:
        self._text = ""
        """The tokens as characters, which Python searches quickly."""
        self._next = self._matched = 0
        """The position after the match, and the length of the match."""
        self._acceptance = AcceptanceRates(_PRIORS)

    def draft(self, tokens: Sequence[int], limit: int, min_chance: float) -> Draft:
        """Guess up to `limit` tokens after `tokens`, which extend those of the previous call."""
        self._follow(tokens)
        draft, chance = Draft([], []), 1.0
        while self._matched and len(draft.tokens) < limit:
            chance *= self._acceptance.rates[_kind(self._matched + len(draft.tokens))]
            if chance < min_chance:
                break
            # A match that overlaps the end of the sequence goes on into the draft itself.
            position = self._next + len(draft.tokens)
            draft.tokens.append(
                tokens[position] if position < len(tokens) else draft.tokens[position - len(tokens)]
            )
            draft.chances.append(chance)
        return draft

    def _follow(self, tokens: Sequence[int]) -> None:
        known = len(self._text)
        self._text += "".join([chr(token % sys.maxunicode) for token in tokens[known:]])
        for token in tokens[known:] if self._matched else ():
            is_right = token == tokens[self._next]
            self._acceptance.record(_kind(self._matched), is_right)
            if not is_right:
                self._matched = 0
                break
            self._next, self._matched = self._next + 1, self._matched + 1
        for length in _MATCH_LENGTHS:
            if length > self._matched:
                if (start := self._text.rfind(self._text[-length:], 0, -1)) < 0:
                    break
                self._next, self._matched = start + length, length


def _kind(matched: int) -> int:
    return bisect.bisect_right(_MATCH_LENGTHS, matched) - 1
