"""Runs the ordinary transforms that stand among device steps, on one results dict at a time.

The plan stops before them. Its images go into their samples' dicts, and what the transforms return
is packed as a worker would have packed it, with the remaining steps still to be planned.
"""

from __future__ import annotations

import pickle
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import xxhash
from mmengine.structures import BaseDataElement
from mmpretrain.datasets import PackInputs

from ..errors import UsageError, describe
from ..files import EncodedImage, is_packable, pixel_of
from ..files.packing import note_masks
from ..kernels import Execution
from ..kernels.cpu.geometry import by_rows
from ..structures import Key, Plan, Sources, global_seed
from ..targets import TARGET_KEYS, metainfo, move_targets, moving_keys
from ..transforms import Track
from .batch import UNFINISHED
from .cuda_use import holds_cuda
from .image_cache import CacheRoom
from .pack import RawImage, Unfinished, data_sample_of, loaded_of, own_copy, unfinished_of
from .steps import type_name

# An ordinary transform does not say how it has moved the pixels.
_LOST_KEYS = ('homography_matrix', 'source_shape')
_Row = tuple[Unfinished, dict]  # what a worker sent of a sample, and its dict now


class NotCachedError(Exception):
    """A worker has met a step that it may not run, and whose result is not in the cache."""


def rows_after(plan: Plan, execution: Execution, sources: Sources) -> list[_Row]:
    """Each sample's dict, with its image and targets as ``plan`` leaves them."""
    images = execution.follow(plan).result()
    arrays, meta = replace(images, data=images.data.cpu()).arrays(), metainfo(plan, sources)
    moved = move_targets(plan, sources, execution.kernels) if moving_keys(sources.extras) else None
    rows = []
    for i, (array, extras) in enumerate(zip(arrays, sources.extras, strict=True)):
        sent = (extras or {}).get(UNFINISHED) or _bystander(extras or {})
        results = own_copy(sent.results)
        if not sent.untouched:
            results.update({key: column[i] for key, column in meta.items()})
        height, width = array.shape[:2]
        for key, value in moved[i].items() if moved else ():
            padded = key in ('gt_seg_map', 'gt_masks', 'gt_depth_map')
            results[key] = (value[..., :height, :width] if padded else value).cpu().numpy().copy()
        if 'img' not in results and sent.has_image:
            image = by_rows(array, np.empty(array.shape, array.dtype))
            results['img'] = image[..., 0] if sent.flat and image.shape[2] == 1 else image
            note_masks(results, plan.pixel)
        rows.append((sent, results))
    return rows


def rows_of(images: Sequence[RawImage]) -> list[_Row]:
    """Each sample's dict as it leaves a worker's last step. Its image may still be a file."""
    rows = []
    for image in images:
        sent = (image.loaded.extras or {}).get(UNFINISHED)
        if sent is None or not sent.untouched:
            raise NotCachedError
        pixels = image.loaded.image
        results = {'img': pixels} if sent.has_image else {}
        rows.append((sent, {**results, **own_copy(sent.results)}))
    return rows


def _bystander(extras: dict) -> Unfinished:
    """For a sample that was sent with no thought of such a step."""
    targets = tuple(key for key in extras if key in TARGET_KEYS)
    pack = PackInputs(algorithm_keys=targets, meta_keys=())
    return Unfinished(dict(extras), defaultdict(lambda: pack), targets, flat=True)


@dataclass
class HostRun:
    """Takes a batch through the next run of such steps in each of its tracks.

    Attributes:
        device: Whose generator is seeded too.
        room: The loader's image cache, if it has one.
        in_worker: Whether only portable steps may run.
        seconds: By step, how long it has taken on each image.
        hits, lookups: Those of the image cache.
    """

    key: Key
    device: torch.device
    room: CacheRoom | None = None
    in_worker: bool = False
    seconds: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    hits: int = 0
    lookups: int = 0

    def run(
        self, tracks: Sequence[Track], rows: Sequence[_Row], samples: Sequence[Any]
    ) -> list[RawImage] | list[torch.Tensor]:
        """The images with their remaining steps, or finished if the kernels cannot take one.

        What the steps have changed in a dict is changed in its data sample.
        """
        owner = {row: track for track in tracks for row in track.rows.tolist()}
        done = [self._steps(owner[row], row, *one) for row, one in enumerate(rows)]
        kinds = {is_packable(one.get('img')) and pixel_of(one) for one, _ in done}
        plain, outputs = len(kinds) > 1 or False in kinds, []
        for row, ((sent, _), (results, shown)) in enumerate(zip(rows, done, strict=True)):
            track, finish = owner[row], self._finished if plain else self._packed
            output, new = finish(track, row, sent, results)
            _merge(samples[row], sent.sample(track.name), new)
            for sample in _tasks(samples[row]):
                keys = shown.intersection(results).difference(sample.all_keys())
                for key in (key for key in keys if _is_free(sample, key)):
                    sample.set_field(results[key], key, field_type='metainfo')
            outputs.append(output)
        return outputs

    def _steps(self, track: Track, row: int, sent: Unfinished, results: dict) -> tuple[dict, set]:
        """The dict after the steps, and those of its new keys that go on the sample."""
        shown, file = set(), sent.file
        for position in track.host_steps:
            before, hosting = set(results), track.steps[position]._hosting
            results, file = self._cached(track, position, row, results, file), None
            if hosting.shows_keys:
                shown |= results.keys() - before - {'img', *TARGET_KEYS}
            for key in _LOST_KEYS:
                results.pop(key, None)
        # A step may write every result to one buffer of its own.
        arrays = {k: v for k, v in results.items() if isinstance(v, np.ndarray | torch.Tensor)}
        return {**results, **own_copy(arrays)}, shown

    def _cached(self, track: Track, position: int, row: int, results: dict, file: Any) -> dict:
        hosting, cache = track.steps[position]._hosting, self.room and self.room.cache
        key = _key(hosting.cache_token, results, file) if hosting.cache_token and cache else None
        kept = cache.get(key) if cache and key else None
        self.hits, self.lookups = self.hits + (kept is not None), self.lookups + bool(key)
        if kept is not None:
            return pickle.loads(kept.data)
        if self.in_worker and (
            not hosting.portable or isinstance(results.get('img'), EncodedImage)
        ):
            raise NotCachedError
        results = self._call(track, position, row, results)
        if cache and key and (content := _pickled(results)):
            cache.put(key, np.frombuffer(content, np.uint8).reshape(1, -1, 1))
        return results

    def _call(self, track: Track, position: int, row: int, results: dict) -> dict:
        step, name, start = track.steps[position], describe(results), time.perf_counter()
        seed = self.key.number('host', track.name, position, row)
        with global_seed(seed, self.device), torch.enable_grad():  # as in a dataloader
            try:
                results = step(results)
            except Exception as error:
                if hasattr(error, 'add_note'):
                    error.add_note(f'It came from {type_name(step)}, on {name}.')
                raise
        if not isinstance(results, dict):
            raise UsageError(
                f'{type_name(step)} returned {results!r:.80} for {name}. It runs after its batch '
                'is made, so it must return the results dict, and cannot drop a sample. Drop '
                'samples in a step before the first network, or from the dataset.'
            )
        self.seconds[type_name(step)].append(time.perf_counter() - start)
        return results

    def _packed(self, track: Track, row: int, sent: Unfinished, results: dict) -> tuple:
        later = track._replace(done=track.host_steps.stop)
        if later.host_steps:
            loaded = unfinished_of(results, sent.packs, sent.targets, untouched=False)
        else:
            loaded = loaded_of(results, sent.targets, digest=False)
        sample = data_sample_of(results, sent.targets, sent.packs[track.name])
        return RawImage(loaded, track.name, track.steps, later.done), sample

    def _finished(self, track: Track, row: int, sent: Unfinished, results: dict) -> tuple:
        for position in range(track.host_steps.stop, len(track.steps)):
            results = self._call(track, position, row, results)
        packed = sent.packs[track.name](results)
        return packed['inputs'], packed['data_samples']


def _key(token: bytes, results: dict, file: bytes | None) -> bytes | None:
    image, rest = results.get('img'), {k: v for k, v in results.items() if k != 'img'}
    if file is None and isinstance(image, np.ndarray) and image.dtype != object:
        pixels = np.ascontiguousarray(image)
        file = xxhash.xxh3_128_digest(pixels.data) + repr((image.shape[:2], image.dtype)).encode()
    elif file is None and not isinstance(image, EncodedImage):
        rest['img'] = image
    # A pickle also shows which equal values are one object, which a journey may change.
    values = [_pickled(item) for item in rest.items()]
    return xxhash.xxh3_128_digest(b''.join([token, file or b'', *values])) if all(values) else None


def _pickled(value: Any) -> bytes:
    """Empty if a worker could not read it."""
    try:
        return b'' if holds_cuda(value) else pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError):
        return b''


def _is_free(sample: Any, key: Any) -> bool:
    """Whether a step's own key can go on a sample without getting in a head's way."""
    taken = not isinstance(key, str) or key.startswith(('pred_', '_')) or key == 'num_classes'
    return not (taken or hasattr(type(sample), key))


def _tasks(sample: Any) -> list[Any]:
    """A multi-task sample keeps its metainfo in each task's sample."""
    return list(sample.values()) if hasattr(sample, 'tasks') else [sample]


def _merge(sample: Any, old: Any, new: Any) -> None:
    """Make in ``sample`` the changes from ``old`` to ``new``. A hook's other edits stay."""
    for key in set(old.all_keys()) - set(new.all_keys()):
        sample.pop(key, None)
    for key, value in new.all_items():
        if all(isinstance(one.get(key), BaseDataElement) for one in (sample, old, new)):
            _merge(sample.get(key), old.get(key), value)
        elif key not in old or not _same(old.get(key), value):
            kind = 'metainfo' if key in new.metainfo_keys() else 'data'
            sample.pop(key, None)
            sample.set_field(value, key, field_type=kind)


def _same(a: Any, b: Any) -> bool:
    try:
        return a is b or (type(a) is type(b) and np.array_equal(a, b))
    except (RuntimeError, TypeError, ValueError):
        return False
