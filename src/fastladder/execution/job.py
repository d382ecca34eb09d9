"""Divide a numbered series of mocks into chunks and batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from fastladder.validation import Floats

type BatchFunction = Callable[[int, int, int], Floats]  # count, seed, start -> (count, columns)


def round_down_to_power_of_two(limit: int) -> int:
    """Return the largest power of two that does not exceed ``limit``, and at least 1."""
    return 2 ** (max(limit, 1).bit_length() - 1)


@dataclass
class ChunkedJob:
    """The values of ``function`` for mocks 0 to ``mock_count``.

    A chunk is the unit of scheduling and storage, identified by the index of its first mock. A
    batch is one call of ``function``, short enough for a run to stop promptly.
    """

    function: BatchFunction
    seed: int
    mock_count: int
    chunk_size: int
    batch_size: int

    def get_chunk_length(self, start: int) -> int:
        return min(self.chunk_size, self.mock_count - start)

    def iterate_batches(self, start: int) -> Iterator[Floats]:
        """Yield the values of the chunk at ``start``, one batch at a time."""
        end = start + self.get_chunk_length(start)
        for batch_start in range(start, end, self.batch_size):
            yield self.function(min(self.batch_size, end - batch_start), self.seed, batch_start)

    def __call__(self, start: int) -> Floats:
        """Return the values of the chunk at ``start``, shape (chunk length, columns)."""
        return np.concatenate(list(self.iterate_batches(start)))
