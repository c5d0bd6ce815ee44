"""What follows from knowing each request's conversation: when later turns arrive, and what their prompts share."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from costmodel.arrays import Flags, Floats, Ints
from costmodel.specs import Blocks
from moeplan.files.traces.recording import NO_SESSION

BLOCK_TOKENS = 64  # where no ids give a size
MOST_BLOCKS = 25_000_000  # past which blocks are made larger
GROWING = 0.75  # the share of later prompts that outgrow the one before, if they hold it; by chance, half would

T = TypeVar("T", bound=np.number)


class Conversations:
    """Requests in the order of their turns. Arguments and results are [request], in the order of `session`."""

    def __init__(self, session: Ints) -> None:
        _, first, number = np.unique(session, return_index=True, return_inverse=True)
        self.order = np.argsort(first[number], kind="stable")  # [turn]
        by_turn = session[self.order]
        self.is_later = np.append(False, by_turn[1:] == by_turn[:-1]) & (by_turn != NO_SESSION)  # [turn]

    @property
    def count(self) -> int:
        return int(np.count_nonzero(~self.is_later))

    def arrivals_s(self, time_s: Floats, delay_s: Floats, answer_s: Floats) -> Floats:
        """A turn without a time comes `delay_s` after the answer before it. NaN where neither is known."""
        time_s, gap_s = time_s[self.order], delay_s[self.order] + np.roll(answer_s[self.order], 1)
        follows = np.isnan(time_s) & self.is_later & ~np.isnan(gap_s)
        return self._by_request(_running_sums(np.where(follows, gap_s, time_s), follows))

    def whole_prompts(self, new_len: Ints, output_len: Ints) -> Ints:
        """Each prompt is its new tokens after all the prompts and answers before it."""
        added = new_len[self.order] + np.roll(output_len[self.order], 1) * self.is_later
        return self._by_request(_running_sums(added, self.is_later))

    def prompts_grow(self, input_len: Ints) -> bool:
        return bool(self._extends(input_len).sum() >= max(1, GROWING * self.is_later.sum()))

    def shared(self, input_len: Ints, tokens: int) -> tuple[Blocks, Ints]:
        """The whole blocks of each prompt, and its cached tokens, if it starts with the shorter one before it.

        The turns that extend each other use the same run of ids.
        """
        extends, length = self._extends(input_len), input_len[self.order]
        longest = length[np.append(~extends[1:], True)]  # [run]
        while (longest // tokens).sum() > MOST_BLOCKS:
            tokens *= 2
        sizes = longest // tokens
        start = self._by_request((np.cumsum(sizes) - sizes)[np.cumsum(~extends) - 1])
        cached = self._by_request(np.roll(length, 1) // tokens * tokens * extends)
        return Blocks(np.arange(sizes.sum()), start, start + input_len // tokens, tokens), cached

    def _extends(self, input_len: Ints) -> Flags:
        length = input_len[self.order]
        return self.is_later & (length > np.roll(length, 1))

    def _by_request(self, by_turn: NDArray[T]) -> NDArray[T]:
        values = np.empty_like(by_turn)
        values[self.order] = by_turn
        return values


def _running_sums(values: NDArray[T], continues: Flags) -> NDArray[T]:
    """Sums that start again wherever a value does not continue the one before."""
    start = np.maximum.accumulate(np.arange(len(values)) * ~continues)
    sums = np.cumsum(np.where(continues, values, 0))
    return values[start] + (sums - sums[start])
