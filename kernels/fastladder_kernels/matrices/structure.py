"""Find the independent blocks of a dense covariance."""

import numpy as np

from fastladder_kernels.runtime.compilation import compile_helper, compile_inline, compile_kernel
from fastladder_kernels.runtime.memory import Array

_STRIP_WIDTH = 64


@compile_helper
def _find_root(parents: Array, i: int) -> int:
    while parents[i] != i:
        parents[i] = parents[parents[i]]
        i = parents[i]
    return i


@compile_inline
def _has_cross_block_entry(row: Array, labels: Array, label: int, start: int, stop: int) -> bool:
    """Return whether ``row[start:stop]`` is non-zero in a column of another label."""
    # Counting over unsigned indices vectorises; an early exit would not.
    other_label_count = 0
    for k in range(np.uint64(start), np.uint64(stop)):
        other_label_count += labels[k] != label
    if other_label_count == 0:
        return False
    entry_count = 0
    for k in range(np.uint64(start), np.uint64(stop)):
        entry_count += (row[k] != 0.0) & (labels[k] != label)
    return entry_count > 0


@compile_kernel
def label_blocks(matrix: Array, labels: Array) -> None:
    """Label connected rows with the index of the first, by union-find on the lower triangle."""
    for i in range(len(matrix)):
        labels[i] = label = i
        row = matrix[i]
        for start in range(0, i, _STRIP_WIDTH):
            stop = min(start + _STRIP_WIDTH, i)
            if not _has_cross_block_entry(row, labels, label, start, stop):
                continue
            for k in range(start, stop):
                if row[k] != 0.0 and labels[k] != label:
                    other = _find_root(labels, k)
                    merged = min(label, other)
                    labels[max(label, other)] = merged
                    labels[k] = labels[i] = label = merged
    for i in range(len(matrix)):
        labels[i] = _find_root(labels, i)
