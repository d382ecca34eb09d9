"""The thread pool and its progress reports."""

import threading

import pytest

from fastladder.execution.threads import WorkerPool, report_progress


def test_map_preserves_order_and_reports_by_size():
    reports = []
    with WorkerPool(3, lambda *report: reports.append(report)) as workers:
        assert workers.map(str.upper, ["ab", "c", "def"], "Stage", size=len) == ["AB", "C", "DEF"]
        workers.map(str.upper, ["unreported"])
    assert reports == [("Stage", 2, 6), ("Stage", 3, 6), ("Stage", 6, 6)]


def test_interrupt_cancels_pending_tasks():
    started = []

    def run_task(number):
        started.append(number)
        threading.Event().wait(0.01)

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), WorkerPool(1, raise_interrupt) as workers:
        workers.map(run_task, range(3000), "Stage")
    assert len(started) < 1000


def test_report_progress_reports_finished_tasks():
    events = []
    for task in report_progress("ab", "Stage", lambda _, done, total: events.append((done, total))):
        events.append(task)
    assert events == ["a", (1, 2), "b", (2, 2)]
