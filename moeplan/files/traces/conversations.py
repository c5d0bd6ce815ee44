"""What follows from knowing each request's conversation: when later turns arrive, and what their prompts share."""

from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from costmodel.arrays import Flags, Floats, Ints
from costmodel.specs import Blocks

NO_SESSION = 0
BLOCK_TOKENS = 64  # where no ids give a size
MOST_BLOCKS = 25_000_000  # past which blocks are made larger
GROWING = 0.75  # the share of later prompts that outgrow the one before, if they hold it; by chance, half would
REPEATING = 0.1  # the share of later turns whose ids start as the turn before's did, below which none hold it

T = TypeVar("T", bound=np.number)


class Conversations:
    """Requests in the order of their turns. Arguments and results are [request], in the order of `session`."""

    def __init__(self, session: Ints, arrival_s: Floats | None = None) -> None:
        """Without times, turns are in the order given."""
        _, first, number = np.unique(session, return_index=True, return_inverse=True)
        self.order = np.lexsort([first[number]] if arrival_s is None else [arrival_s, first[number]])  # [turn]
        by_turn = session[self.order]
        self.is_later = np.append(False, by_turn[1:] == by_turn[:-1]) & (by_turn != NO_SESSION)  # [turn]

    @property
    def count(self) -> int:
        return int(np.count_nonzero(~self.is_later))

    @property
    def first_turns(self) -> Ints:
        """The request that starts each conversation: [conversation]."""
        return self.order[~self.is_later]

    @property
    def numbers(self) -> Ints:
        """The number of each request's conversation."""
        return self._by_request(np.cumsum(~self.is_later) - 1)

    def arrivals_s(self, time_s: Floats, delay_s: Floats, answer_s: Floats) -> Floats:
        """A turn without a time comes `delay_s` after the answer before it. NaN where neither is known."""
        time_s = time_s[self.order]
        gap_s = delay_s[self.order] + np.roll(answer_s[self.order], 1)
        follows = np.isnan(time_s) & self.is_later & ~np.isnan(gap_s)
        return self._by_request(_running_sums(np.where(follows, gap_s, time_s), follows))

    def whole_prompts(self, new_len: Ints, output_len: Ints) -> Ints:
        """Each prompt is its new tokens after all the prompts and answers before it."""
        added = new_len[self.order] + np.roll(output_len[self.order], 1) * self.is_later
        return self._by_request(_running_sums(added, self.is_later))

    def prompts_grow(self, input_len: Ints) -> bool:
        return bool(self._extends(input_len).sum() >= max(1, GROWING * self.is_later.sum()))

    def ids_repeat(self, blocks: Blocks) -> bool | None:
        """Whether later turns start with the block that the turn before did. None if no turn can show it."""
        counts = (blocks.stop - blocks.start)[self.order]
        first_id = blocks.ids.take(blocks.start[self.order], mode="clip")
        comparable = self.is_later & (counts > 0) & (np.roll(counts, 1) > 1)  # the id of a part of a block may change
        return bool((first_id == np.roll(first_id, 1))[comparable].mean() >= REPEATING) if comparable.any() else None

    def ids_collide(self, blocks: Blocks, input_len: Ints) -> bool:
        """Whether most blocks that later turns add have an id that another conversation has too.

        Such a block follows its own conversation's answer, so only a copy of that conversation could share it.
        Copies have the same sum of prompts, and count as one.
        """
        counts = blocks.stop - blocks.start
        before = self._by_request(np.roll(counts[self.order], 1))
        adds = self._by_request(self.is_later) & (counts > before)
        if not adds.any():
            return False
        owner = np.repeat(np.bincount(self.numbers, input_len)[self.numbers], counts)  # [id in the file]
        least = np.full(len(blocks.ids), np.inf)
        most = np.zeros(len(blocks.ids))
        np.minimum.at(least, blocks.ids, owner)
        np.maximum.at(most, blocks.ids, owner)
        return bool((least < most)[blocks.ids[(blocks.start + before)[adds]]].mean() >= 0.5)

    def shared(self, input_len: Ints, tokens: int) -> Blocks:
        """The whole blocks of each prompt, if it starts with the shorter one before it.

        The turns that extend each other use the same run of ids.
        """
        extends = self._extends(input_len)
        length = input_len[self.order]
        longest = length[np.append(~extends[1:], True)]  # [run]
        while (longest // tokens).sum() > MOST_BLOCKS:
            tokens *= 2
        sizes = longest // tokens
        start = self._by_request((np.cumsum(sizes) - sizes)[np.cumsum(~extends) - 1])
        return Blocks(np.arange(sizes.sum()), start, start + input_len // tokens, tokens)

    def continued(self, input_len: Ints, new: Blocks) -> Blocks:
        """As `shared`, where `new` has the ids of each turn's new tokens: those of first turns are kept."""
        whole = self.shared(input_len, new.tokens)
        if whole.tokens != new.tokens:
            return whole
        ids = whole.ids + len(new.ids)
        for turn in self.first_turns:
            first_ids = new.ids[new.start[turn] : new.stop[turn]][: whole.stop[turn] - whole.start[turn]]
            ids[whole.start[turn] : whole.start[turn] + len(first_ids)] = first_ids
        return replace(whole, ids=np.unique(ids, return_inverse=True)[1])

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
