"""One forward pass for the steps of several adapters, so that the base's weights are read once.

Each adapter has an engine and pages of its own. Whichever engine is ready first runs the pass.
"""

from __future__ import annotations

import threading
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from continuum.backends.local.adapters.kernels import AdapterKernels, Pools, Share
from continuum.backends.local.kernels.interface import Positions
from continuum.backends.local.models.decoder import Batch, Decoder
from continuum.concurrency import ForkSafe

GATHER_SECONDS = 0.005
"""How long a pass waits for the engines that took part in the last one."""


class _Step(NamedTuple):
    decoder: Decoder
    batch: Batch
    logits: Future[NDArray[np.float32]]


class JointPasses(ForkSafe):
    def __init__(self) -> None:
        super().__init__(lock_rank=4)
        self.after_fork()

    def after_fork(self) -> None:
        self._waiting: list[_Step] = []
        self._is_running, self._num_expected = False, 1
        self._changed = threading.Condition(self.lock)

    def forward(self, decoder: Decoder, batch: Batch) -> NDArray[np.float32]:
        own = _Step(decoder, batch, Future())
        with self._changed:
            self._waiting.append(own)
            self._changed.notify_all()
            self._changed.wait_for(lambda: own.logits.done() or not self._is_running)
            if own.logits.done():
                return own.logits.result()
            self._is_running = True
            self._changed.wait_for(lambda: len(self._waiting) >= self._num_expected, GATHER_SECONDS)
            steps, self._waiting = self._waiting, []
        try:
            for step, logits in zip(steps, _run(steps), strict=True):
                step.logits.set_result(logits)
        except Exception as error:
            for step in steps:
                step.logits.set_exception(error)
        finally:
            with self._changed:
                self._is_running, self._num_expected = False, len(steps) + len(self._waiting)
                self._changed.notify_all()
        return own.logits.result()


def _run(steps: list[_Step]) -> list[NDArray[np.float32]]:
    decoder, batches = steps[0].decoder, [step.batch for step in steps]
    kernels = cast(AdapterKernels, decoder.kernels)
    shares, logit_rows, features, positions, end, table_end = [], list[int](), [], [], 0, 0
    for step, batch in zip(steps, batches, strict=True):
        rows, first_logit = slice(end, end := end + len(batch.ids)), len(logit_rows)
        table = slice(table_end, table_end := table_end + len(batch.positions.table))
        spans = batch.positions.spans + np.array([rows.start, 0, 0, table.start], np.int32)
        positions.append(batch.positions._replace(spans=spans))
        logit_rows += [rows.start + row for row in batch.logit_rows]
        features += [(rows.start + row, image) for row, image in batch.features]
        deltas = cast(AdapterKernels, step.decoder.kernels).deltas
        shares.append(Share(deltas, rows, slice(first_logit, len(logit_rows)), table))
    joint = replace(
        batches[0],
        ids=np.concatenate([batch.ids for batch in batches]),
        positions=Positions(*map(np.concatenate, zip(*positions, strict=True))),
        pages=Pools([batch.pages for batch in batches]),
        logit_rows=logit_rows,
        features=features,
    )
    kernels.shares = shares
    try:
        logits = decoder(joint)
    finally:
        kernels.shares = ()
    return [logits[share.logit_rows] for share in shares]
