"""mmpretrain's explicit form: a PackRawInputs names a pipeline of the preprocessor."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import mmcv
from mmpretrain.datasets import CIFAR10, MNIST, PackInputs
from mmpretrain.datasets import transforms as stock

from ..bindings import RunInPreprocessor
from ..errors import UsageError, type_name
from ..lazy import ADAPTERS, EightBit, adapter_for, steps_in
from ..lazy.record import Place, Row
from ..preprocessor.building import nested_steps, why_not_lazy, with_from_key
from ..preprocessor.trial import keeps_waiting
from ..targets import TARGET_KEYS
from ..zoos.pretrain import PackRawInputs
from .config_tree import Site
from .explicit_form import ExplicitForm, StaysStockError
from .pipeline_configs import PACKS

_LOADS = (mmcv.LoadImageFromFile, mmcv.LoadAnnotations)
_MASK_GENERATORS = (stock.processing.BEiTMaskGenerator, stock.processing.SimMIMMaskGenerator)
_EIGHT_BIT_COLOURS = (
    'color', 'grayscale', 'color_ignore_orientation', 'grayscale_ignore_orientation',
)  # fmt: skip
# What stock's steps write, and a data sample that is made before them would lack.
_UNSEEN_KEYS = {
    'img', 'scale', 'scale_idx', 'keep_ratio', 'pad_shape', 'pad_fixed_size', 'pad_size_divisor',
}  # fmt: skip
_CLASSIFICATION_DATASETS = ('mmpretrain.datasets.', 'mmgpuaug.zoos.')


class Split(NamedTuple):
    """The steps that stay and, for each test-time view, those that move and the pack step."""

    staying: list
    views: list[tuple[list, Any]]
    tta: bool


class NamedForm(ExplicitForm):
    def is_written(self, site: Site) -> bool:
        return bool(self.raw_packs(site))

    def rewritten(self, site: Site) -> Split:
        if not site.steps or not isinstance(site.steps[-1], Mapping):
            raise StaysStockError('it does not end with the config of a pack step')
        body, views = site.steps[:-1], self.views(site)
        for *own, pack in views:
            self._check_pack(pack)
            for step in own:
                if why := self._why_stays(step, site):
                    raise StaysStockError(
                        f'in its test-time augmentation, {type_name(step)} cannot move: {why}'
                    )
        self.check_size(site)
        # With --tta on a config in this form, the steps before its PackRawInputs stay as they are.
        is_raw = any(self.kind(view[-1]) is PackRawInputs for view in views)
        staying, moving = (body, []) if is_raw else self._split(body, site)
        moved = [([*moving, *own], pack) for *own, pack in views]
        if not self.networks(moving):
            self._check_handover(staying, [step for steps, _ in moved for step in steps], site)
        return Split(staying, moved, self.kind(site.steps[-1]) is mmcv.TestTimeAug)

    def replace(self, site: Site, rewritten: Split) -> None:
        original, name = site.steps, self.feed.name
        packs = [self._pack(site, rewritten.staying, *view) for view in rewritten.views]
        last = dict(type='TestTimeAug', transforms=[packs]) if rewritten.tta else packs[0]
        site.holder[site.key] = [*rewritten.staying, last]
        for alias in ('train_pipeline', 'val_pipeline', 'test_pipeline'):  # what people read
            if self.cfg.get(alias) == original and name in (alias.partition('_')[0], 'val'):
                self.cfg[alias] = site.steps

    def check(self, site: Site) -> None:
        """Also has its PackRawInputs send whole results, if their pipeline needs those."""
        self.check_order(site)
        for pack in self.raw_packs(site):
            if pack.get('pipeline') not in self.pipelines:
                raise UsageError(
                    f'{site.path}: PackRawInputs names the pipeline {pack.get("pipeline")!r}, and '
                    f"the model's data_preprocessor has {list(self.pipelines)}. Add it to "
                    'pipelines; a data_preprocessor inside model hides the top-level one.'
                )
            if self.having(self.pipelines[pack['pipeline']], RunInPreprocessor):
                pack['keep_results'] = True
        self.check_staying(site.steps[:-1], site, 'it comes before a PackRawInputs')

    def rows(self, site: Site) -> list[Row]:
        staying, packs, name = site.steps[:-1], self.raw_packs(site), self.feed.name
        rows, blocker = list[Row](), PackRawInputs.__name__
        for step in reversed(staying):
            if self.kind(step) in _LOADS:
                why = 'it reads the files'
            elif self._needs_no_pixels(step):
                why = 'it reads no pixels'
            elif self.networks(step):
                why = 'it crops from its cache file, without the network'
            elif why := self._why_stays(step, site):
                blocker = type_name(step)
            else:
                why = f'it comes before {blocker}'
            rows.insert(0, Row(name, type_name(step), Place.WORKERS, why))
        for number, pack in enumerate(packs, 1):
            view, steps = f'{name}, view {number}' if len(packs) > 1 else name, pack['pipeline']
            rows += [row for step in self.pipelines[steps] for row in self._moved(view, step)]
            rows += [Row(view, 'normalisation', Place.DEVICE)] * (not self.pipelines[steps])
        return rows

    def _moved(self, view: str, step: Any) -> list[Row]:
        if not (isinstance(step, Mapping) and self.kind(step) is RunInPreprocessor):
            return [Row(view, type_name(step), Place.DEVICE)]
        why, inner = 'it runs on one image at a time', step['transforms']
        inner = inner if isinstance(inner, list | tuple) else [inner]
        return [Row(view, type_name(one), Place.TRAINING_PROCESS, why) for one in inner]

    def _split(self, body: list, site: Site) -> tuple[list, list]:
        """All moves from the first network on, and so do the steps before it that can."""
        first = next((n for n, step in enumerate(body) if self.networks(step)), len(body))
        start, lifted, built = first, [], dict[int, Any]()
        while start:
            if not self._needs_no_pixels(body[start - 1]):
                if self._why_stays(body[start - 1], site):
                    break
                built[start - 1] = self.built(body[start - 1], site)
            start -= 1
        # A step may take only what another makes, as torchvision's take a PIL image.
        while not keeps_waiting([built[n] for n in range(start, first) if n in built]):
            start += 1
        moving: list = []
        for step in body[start:]:
            if self._needs_no_pixels(step) and not self.having(moving, RunInPreprocessor):
                lifted.append(step)
            elif self.kind(step) is not RunInPreprocessor and self._why_stays(step, site):
                moving.append(dict(type=RunInPreprocessor.__name__, transforms=[step]))
            else:
                moving.append(step)
        return [*body[:start], *lifted], moving

    def _needs_no_pixels(self, step: Any) -> bool:
        """Whether it is a mask generator, or holds nothing else."""
        kinds = map(self.kind, nested_steps(step))
        own = [kind for kind in kinds if not (kind in ADAPTERS and ADAPTERS[kind][0].holds_steps)]
        return bool(own) and all(kind in _MASK_GENERATORS for kind in own)

    def _why_stays(self, step: Any, site: Site) -> str:
        """Why the preprocessor could not leave the step's pixels to the kernels, if so."""
        if not isinstance(step, Mapping):
            return 'it is an object, not a config'
        for one in nested_steps(step):
            if not self.is_known(one):
                return f'{"it" if one is step else f"its {type_name(one)}"} has no adapter'
        return why_not_lazy(self.built(step, site))

    def _check_pack(self, pack: Any) -> None:
        if self.kind(pack) not in PACKS or not isinstance(pack, Mapping):
            raise StaysStockError(f'it ends with {type_name(pack)}, not with PackInputs')
        if pack.get('input_key', 'img') != 'img':
            raise StaysStockError(f'its input is {pack["input_key"]!r}, not the image')
        fields, metainfo = set(pack.get('algorithm_keys') or ()), set(pack.get('meta_keys', ()))
        for task in (pack.get('task_handlers') or {}).values():
            given = task if isinstance(task, Mapping) else vars(task)
            metainfo.update(given.get('algorithm_keys') or (), given.get('meta_keys', ()))
        if unseen := (fields | metainfo) & _UNSEEN_KEYS:
            raise StaysStockError(f'it packs {min(unseen)!r}, which the later steps write')
        if fixed := metainfo.intersection(TARGET_KEYS):
            raise StaysStockError(f'it packs {min(fixed)!r} where it could not follow the image')

    def _check_handover(self, staying: list, moving: list, site: Site) -> None:
        """Move nothing if PackRawInputs would not get images that the moving steps take."""
        conversions = self.having(staying, stock.NumpyToPIL | stock.PILToNumpy)
        if self.having(conversions[-1:], stock.NumpyToPIL):
            raise StaysStockError('it packs PIL images')
        if staying and self.kind(staying[-1]) is stock.MultiView:
            raise StaysStockError(f'MultiView cannot move: {self._why_stays(staying[-1], site)}')
        if not any(map(self._may_load_deep, staying)):
            return
        adapters = map(adapter_for, steps_in(self.built(step, site) for step in moving))
        if len(self.feed.sites) > 1 or any(isinstance(one, EightBit) for one in adapters):
            raise StaysStockError(
                'its images may be 16-bit or float, with a colour step or a second pipeline, which '
                'only GpuAugRunner moves'
            )

    def _may_load_deep(self, step: Any) -> bool:
        if self.kind(step) is not mmcv.LoadImageFromFile:
            return False
        given = step if isinstance(step, Mapping) else vars(step)
        is_unusual = given.get('color_type', 'color') not in _EIGHT_BIT_COLOURS
        return is_unusual or bool(given.get('to_float32'))

    def _pack(self, site: Site, staying: list, moving: list, given: Any) -> dict:
        is_raw = self.kind(given) is PackRawInputs
        moving = [*self.pipelines.get(given['pipeline'], ()), *moving] if is_raw else moving
        pack = {k: v for k, v in dict.items(given) if k not in ('_scope_', 'input_key', 'fallback')}
        pack.update(type=PackRawInputs.__name__, pipeline=self._register(moving))
        keys = list(pack.get('meta_keys', PackInputs.DEFAULT_META_KEYS))
        configs = (step for step in nested_steps(moving) if isinstance(step, Mapping))
        wanted = [step['from_key'] for step in configs if step.get('from_key')]
        if not set(wanted) <= {*keys, *(pack.get('algorithm_keys') or ())}:
            pack['meta_keys'] = tuple(dict.fromkeys(keys + wanted))
        if is_raw:
            return pack
        dataset = self.dataset_of(site)
        is_stock = getattr(dataset, '__module__', '').startswith(_CLASSIFICATION_DATASETS)
        if len(staying) > 1 or not is_stock:  # there may be targets, which stock drops unasked
            pack.setdefault('algorithm_keys', ())
        holds_arrays = isinstance(dataset, type) and issubclass(dataset, CIFAR10 | MNIST)
        makers = [self.kind(step) for step in staying if not self._needs_no_pixels(step)]
        gives_array = all(kind in _LOADS for kind in makers) and (makers or holds_arrays)
        if not (gives_array or self.networks(moving)):
            pack['fallback'] = with_from_key([*moving, given])
        return pack

    def _register(self, steps: list) -> str:
        """The name of the preprocessor's pipeline with these steps. Training has its own."""
        name = self.feed.name
        for known, existing in self.pipelines.items():
            if existing == steps and known.startswith('train') == name.startswith('train'):
                return known
        names = itertools.chain([name], (f'{name}_{number}' for number in itertools.count(2)))
        free = next(one for one in names if one not in self.pipelines)
        self.pipelines[free] = steps
        return free
