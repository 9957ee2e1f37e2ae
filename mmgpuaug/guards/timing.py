"""The moment at which the guards measure: just before a run's first batch."""

from __future__ import annotations

from typing import Any

from mmengine.hooks import Hook


class BeforeFirstBatch(Hook):
    """Acts once in a run, when all other hooks have prepared its first epoch.

    A step may need what they set, such as the epoch's number, or they may replace the pipeline.
    """

    priority = 'LOWEST'
    _is_due = False

    def before_first_batch(self, runner: Any) -> None:
        raise NotImplementedError

    def before_run(self, runner: Any) -> None:
        self._is_due = True

    def before_train_epoch(self, runner: Any) -> None:
        if self._is_due:
            self._is_due = False
            self.before_first_batch(runner)

    before_val_epoch = before_test_epoch = before_train_epoch
