"""What the adapters of mmseg and mmdet, the libraries of dense prediction, share."""

from __future__ import annotations

from ..lazy import Adapter, LazyImage, LazyTensor, current_run
from ..lazy.record import Outcome
from ..lazy.results import lift
from ..targets.misfits import listed_misfits, map_misfits
from ..transforms.base import OUR_SCALING, whole_scaling


class Annotating(Adapter):
    """For a step that loads annotations. It takes any image, or none."""

    draws = needs_image = False
    outcome = Outcome.NO_PIXELS

    def declines(self, image: LazyImage) -> str:
        return ''

    def transform(self, results: dict) -> dict:
        warnings = current_run().warnings
        # These come first, since stock's step raises for some of them, and does not say why.
        warnings.update(one.warning(results) for one in listed_misfits(results))
        results = super().transform(results)  # type: ignore[misc]
        warnings.update(one.warning(results) for one in map_misfits(results))
        return results


class Bgr(Adapter):
    """For a step whose ops take only 8-bit colour images."""

    def declines(self, image: LazyImage) -> str:
        return super().declines(image) if image.is_bgr else f'it has no kernel for {image.pixel}'


class Packing(Adapter):
    """For a pack step. The data sample is stock's own."""

    draws = needs_image = False
    packs, outcome = True, Outcome.PACKED

    def declines(self, image: LazyImage) -> str:
        return "it packs 'img' as metainfo" if 'img' in self.meta_keys else super().declines(image)

    def transform(self, results: dict) -> dict:
        if OUR_SCALING in results:
            results['scale_factor'] = results[OUR_SCALING] = whole_scaling(results)
        image = None if 'img' in self.meta_keys else lift(results, current_run(), carry=False)
        if image is None:
            return super().transform(results)  # type: ignore[misc]
        rest = {key: value for key, value in results.items() if key != 'img'}
        return {'inputs': LazyTensor(image), **super().transform(rest)}  # type: ignore[misc]
