"""What each step of a run reads. It follows from the contract and the step's number, so there is no state to lose."""

from collections.abc import Iterator, Mapping

from narrowcast.contract.contract import Contract
from narrowcast.data.corpus import Corpus
from narrowcast.data.windows import Batch, Windows
from narrowcast.errors import InputError
from narrowcast.messages import occasionally


class Feed:
    """`staged` holds the corpora of the stages that name their own, by stage number from 1.

    The ranks take a step's microbatches in turn, so that together they read just what one rank would.
    """

    def __init__(self, contract: Contract, main: Corpus, staged: Mapping[int, Corpus], rank: int = 0) -> None:
        self._rank, self._ranks = rank, contract.ranks
        self._schedule, inputs, size = contract.schedule, contract.inputs, len(main.tokens)
        sequence = self._schedule.sequence
        self.held_out = range(size)[-max(min(int(size * inputs.holdout), inputs.holdout_tokens), sequence + 1) :]
        self._validation = Windows(main, [self.held_out], sequence)
        # The held-out end of each file, which stays out of training wherever else that file turns up.
        ends: dict[str, int] = {}
        for part in main.parts:
            ends[part.digest] = max(ends.get(part.digest, 0), part.end - max(part.start, self.held_out.start))

        self._stages = []
        for stage in range(1, len(self._schedule.accumulation) + 1):
            corpus = staged.get(stage, main)
            stop = self.held_out.start if corpus.identity == main.identity else len(corpus.tokens)
            self._stages.append(Windows(corpus, list(_without(ends, corpus, stop)), sequence))
            if not self._stages[-1] or not self._validation:
                names = inputs.stage_data.get(stage, inputs.data) if self._validation else inputs.data
                raise InputError(
                    f"{', '.join(names) or 'The built-in corpus'} is too short: training and validation each need a "
                    f"window of {sequence + 1:,} tokens of their own. Add data, or lower --sequence."
                )

    def place(self, step: int) -> tuple[Windows, int]:
        """The windows that a step draws from, and how many of them all ranks have drawn before it."""
        schedule, stage = self._schedule, self._schedule.stage_at(step)
        microbatches = sum(
            tier * (min(schedule.first_step(earlier + 1), step) - schedule.first_step(earlier))
            for earlier, tier in enumerate(schedule.accumulation[: stage + 1])
            if self._stages[earlier].corpus.identity == self._stages[stage].corpus.identity
        )
        return self._stages[stage], microbatches * schedule.microbatch * self._ranks

    def training(self, step: int) -> list[Batch]:
        (windows, position), size = self.place(step), self._schedule.microbatch
        positions = range(position, position + size * self._ranks * self._schedule.accumulation_at(step), size)
        return [
            windows.read(windows.shuffled_starts(start, size, self._schedule.seed))
            for start in positions[self._rank :: self._ranks]
        ]

    def validation(self) -> Iterator[tuple[Batch, bool]]:
        """This rank's batches, and whether each counts. A rank that has run out keeps FSDP's company with a repeat."""
        windows, size = self._validation, self._schedule.microbatch
        indices, report = range(len(windows)), occasionally(5, at_once=False)
        for turn in indices[:: size * self._ranks]:
            report(f"validating: {turn:,} of {len(indices):,} windows")
            mine = indices[turn + self._rank * size :][:size]
            yield windows.read(map(windows.start, mine or indices[:1])), bool(mine)


def _without(ends: Mapping[str, int], corpus: Corpus, stop: int) -> Iterator[range]:
    """The stream up to `stop`, less the last `ends[digest]` tokens of each file."""
    start = 0
    for part in corpus.parts:
        if count := ends.get(part.digest, 0):
            yield range(start, min(part.end - count, stop))
            start = part.end
    yield range(start, stop)
