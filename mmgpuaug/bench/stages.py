"""CPU time by stage, from file to normalised batch, with the worker's part run in this process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ..engine.inspection import loader_of, quiet_runner
from ..guards.parts import preprocessor_of
from ..loader import Loader
from ..networks import model_crops
from ..tuning.caching import settle
from ..tuning.limits import Limits
from .routes import Route
from .sampling import batches_of
from .timing import Clock

WORKER, PREPROCESSOR = 'worker', 'preprocessor'


class StagedEpoch:
    """Loads and preprocesses the same few batches at each call, for ``timing.compare``.

    The preprocessor's stage includes the upload, any decoding on the device, and paused samples.
    """

    def __init__(self, stack: contextlib.ExitStack, route: Route, phase: str, batches: int) -> None:
        cfg = route.with_options(prefetch=False).cfg
        runner = stack.enter_context(quiet_runner(cfg, route.runner_class))
        self.batch_size = runner.cfg[f'{phase}_dataloader']['batch_size']
        changes = batches_of(self.batch_size, batches)
        self.loader = loader_of(runner, phase, num_workers=0, **changes)
        self.preprocessor = preprocessor_of(runner)
        self.batches, self.training = batches, phase == 'train'
        crops = model_crops(self.loader.steps()) if isinstance(self.loader, Loader) else []
        settle({phase: self.loader}, {}, Limits.read(), repeated=True)
        if any(crop.cache for crop in crops):  # the image cache fills only once the boxes are known
            list(self(Clock()))

    def __call__(self, clock: Clock) -> Iterator[None]:
        source = iter(self.loader)
        for _ in range(self.batches):
            with clock.stage(WORKER):
                batch = next(source)
            with clock.stage(PREPROCESSOR):
                self.preprocessor(batch, self.training)
                del batch
            clock.images += self.batch_size
            yield
