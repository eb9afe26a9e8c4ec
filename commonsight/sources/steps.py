"""A listing as a tree of steps, so that a large one can be suspended and continued in parallel tasks."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from commonsight.sources.items import FileKind, Item

# A task's deferred work is split into about this many batches, or more if they would exceed the budget.
_FAN_OUT = 16


class Step(NamedTuple):
    """`function(task, *args)` yields the next outputs of a listing. `cost` estimates its time, in rows."""

    function: Callable[..., Iterable[StepOutput]]
    args: tuple[Any, ...]
    cost: int = 1


# A finished row; a file with its kind, which may expand to many rows; or a further step.
type StepOutput = Item | tuple[FileKind, Item] | Step


class SourceArgument(NamedTuple):
    """A source as the user wrote it, after brace expansion, with its index in the user's list of sources."""

    source_index: int
    source: str


# Unprocessed outputs in listing order, each with the source that it came from.
type PendingOutputs = list[tuple[SourceArgument, StepOutput]]


@dataclass
class ListingTask:
    """Runs steps until their cost, or the number of rows, would exceed `budget`, and defers the rest.

    A worker always runs its first step, to guarantee progress. The driver runs no step over the budget.
    """

    budget: int
    on_driver: bool
    rows: list[Item] = field(default_factory=list)
    deferred: PendingOutputs = field(default_factory=list)  # These follow `rows` in listing order.
    nonempty_source_indices: set[int] = field(default_factory=set)
    skipped_counts: Counter[str] = field(default_factory=Counter)  # Files without a row, by format name.

    def run(
        self,
        pending: PendingOutputs,
        resolve_file: Callable[[SourceArgument, FileKind, Item], Item | Step | None],
    ) -> None:
        """Process `pending` depth first. `resolve_file` maps a file to its row, a step, or None to skip it.

        The stack is explicit, because directories can nest deeper than Python's recursion limit.
        """
        total_cost = 0
        for argument, first_output in pending:
            stack: list[Iterator[StepOutput]] = [iter([first_output])]
            previous_row_count = len(self.rows)
            while stack:
                for output in stack[-1]:
                    resolved = output if isinstance(output, Item | Step) else resolve_file(argument, *output)
                    if resolved is None:
                        continue
                    is_over_budget = isinstance(resolved, Step) and self._is_over_budget(total_cost, resolved)
                    if self.deferred or is_over_budget:
                        self.deferred.append((argument, resolved))
                    elif isinstance(resolved, Item):
                        self.rows.append(resolved)
                    else:
                        total_cost += resolved.cost
                        stack.append(iter(resolved.function(self, *resolved.args)))
                        break
                else:
                    stack.pop()
            if len(self.rows) > previous_row_count:
                self.nonempty_source_indices.add(argument.source_index)

    def split_deferred(self) -> list[PendingOutputs]:
        """Return `deferred` as consecutive batches of similar cost, one for each further task."""
        costs = np.array(
            [output.cost if isinstance(output, Step) else 1 for _, output in self.deferred], float
        )
        batch_cost = max(min(self.budget, costs.sum() / _FAN_OUT), 1)
        batch_ids = (np.cumsum(costs) - costs) // batch_cost
        starts = np.flatnonzero(np.diff(batch_ids, prepend=-1)).tolist()
        return [self.deferred[start:end] for start, end in zip(starts, [*starts[1:], None], strict=False)]

    def _is_over_budget(self, total_cost: int, step: Step) -> bool:
        must_progress = not self.on_driver and total_cost == 0
        return max(total_cost, len(self.rows)) + step.cost > self.budget and not must_progress
