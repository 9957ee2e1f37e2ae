"""Finds the boxes that 0.1.0 and 0.2.0 have stored. Nothing else knows how they keyed them.

A box is now keyed by the ops before its crop. They keyed it by the attributes of the steps before
the crop, back to the last step that they ran in a worker, and by a hash of the image at that point.
A box that is found here goes through the same check as any other, and is stored under its new key.
"""

from __future__ import annotations

import base64
import itertools
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from typing import Any

import numpy as np
import xxhash

from ..errors import type_name
from ..lazy import BatchStep, LazyImage, adapter_for, steps_in
from ..lazy.bases import Resident
from ..lazy.record import Outcome
from ..transforms import DeviceTransform
from . import identity
from .box_cache import BoxCache
from .box_file import NO_OWNER
from .segmenting import Segmenting
from .viewing import Look, ViewingStep, cache_key

# Steps, the hash of the image that they begin with, and whether that is the hash of a file.
Start = tuple[list, bytes | None, bool]


class Release(Enum):
    SECOND = '0.2.0'
    FIRST = '0.1.0'


# The attributes that our own steps had. Stock's steps had stock's.
_ATTRIBUTES = {
    'CLAHE': ('clip_limit', 'per_channel', 'prob', 'tile_grid_size'),
    'CropWindow': ('align', 'anchor', 'from_key', 'pad_val', 'random', 'relative', 'size'),
    'Letterbox': ('backend', 'interpolation', 'pad_val', 'position', 'size'),
    'RotateToPortrait': ('clockwise',),
    'ScaleIntensity': ('clip', 'dtype', 'per_channel', 'percentiles', 'to', 'window'),
}
# For each of our own networks, the files that its methods were in. See ``_TEXTS``.
_FILES = {
    'BinarySegmentor': ('cropnet/model.py', 'cropnet/first.py'),
    'ConfiguredModel': ('networks/configured.py',),
    'DemoSegmentor': ('cropnet/first.py',),
    'DemoUNet': ('cropnet/first.py',),
    'SmallUNet': ('cropnet/model.py', 'cropnet/first.py'),
}
_keys: weakref.WeakKeyDictionary[Any, dict[Release, str]] = weakref.WeakKeyDictionary()


def releases_in(store: BoxCache, crop: ViewingStep) -> list[Release]:
    """The older releases that may have left boxes of this crop's network in ``store``."""
    if not len(store):
        return []
    second = xxhash.xxh3_64_digest(_network_keys(crop)[Release.SECOND].encode())
    owners = {Release.SECOND: second, Release.FIRST: NO_OWNER}
    return [release for release, owner in owners.items() if store.has_boxes_of(owner)]


def older_box(
    store: BoxCache, releases: Sequence[Release], crop: ViewingStep, look: Look, pipeline: Sequence
) -> bytes | None:
    """The box that one of ``releases`` has stored for the image that a crop is looking at."""
    if look.origin.history is None:
        return None
    for steps, digest, by_file in _starts(look, pipeline):
        for release in releases:
            history = [_signature(step, release) for step in steps]
            if box := store.get(cache_key(_network_keys(crop)[release], history, digest), by_file):
                return box
    return None


def _starts(look: Look, pipeline: Sequence) -> Iterator[Start]:
    """The ways in which an older release may have come to ``look.image``.

    Each must really give that image, since the file may also hold its box after other steps.
    """
    before = _steps_before(look.step, pipeline) or []
    yield from _sources(look, before, pipeline)
    # Of a Compose that a worker of 0.2.0 had planned, only the Compose itself counted.
    in_workers = itertools.takewhile(lambda step: not _pauses(step), pipeline)
    if inner := {id(one) for step in in_workers for one in _counted(step)[:-1]}:
        yield from _sources(look, [step for step in before if id(step) not in inner], pipeline)
    if look.origin.history:  # a worker ran all the steps before the crop
        yield [], _hashed(look.image), False


def _sources(look: Look, before: list, pipeline: Sequence) -> Iterator[Start]:
    """The starts from which the last steps of ``before`` were planned."""
    image, origin = look.image, look.origin
    cut = max((n + 1 for n, step in enumerate(before) if not _was_planned(step)), default=0)
    steps, base = before[cut:], image.base
    last = adapter_for(pipeline[-1]) if pipeline else None
    from_workers = isinstance(base, Resident) and not any(map(_has_own_plan, steps))
    if from_workers and not (last and last.packs) and base.origin(False).history:
        # In the explicit form, the dataset's pipeline has added ops of its own.
        yield steps, _hashed(LazyImage(base, base.size, image.pixel)), False
    elif not origin.history or (steps and not any(map(_was_planned, before[:cut]))):
        # One of these steps may have had no kernel for its arguments, and have made the source.
        for start in range(len(steps) + 1):
            if start == 0 or not origin.history or _declines(steps[start - 1], image):
                yield steps[start:], origin.pixels, False
                yield steps[start:], origin.file, True


def _steps_before(crop: ViewingStep, steps: Iterable[Any], in_a_row: bool = True) -> list | None:
    """Those that lead to ``crop``, or None if ``steps`` do not hold it."""
    before: list[Any] = []
    for step in steps:
        if step is crop:
            return before
        inner = getattr(step, 'subroutines', None) or getattr(step, 'transforms', ())
        if any(one is crop for one in steps_in([step])):
            in_order = type_name(step) in ('Compose', 'RandomApply')
            return before + (_steps_before(crop, inner, in_order) or [])
        before += _counted(step) if in_a_row else []
    return None


def _counted(step: Any) -> list:
    """A Compose counted after its own steps."""
    inner = _children(step) if all(map(_was_planned, steps_in([step]))) else ()
    return [*(one for child in inner for one in _counted(child)), step]


def _children(step: Any) -> Sequence[Any]:
    return step.transforms if type_name(step) == 'Compose' else ()


def _was_planned(step: Any) -> bool:
    adapter = adapter_for(step)
    waits = isinstance(step, BatchStep) or bool(adapter and adapter.outcome is Outcome.WAITED)
    return waits and all(map(_was_planned, _children(step)))


def _pauses(step: Any) -> bool:
    return any(isinstance(one, BatchStep) for one in steps_in([step]))


def _has_own_plan(step: Any) -> bool:
    """Whether it makes its images, which then become the base of the later ops."""
    return isinstance(step, BatchStep) and not isinstance(step, ViewingStep)


def _declines(step: Any, image: LazyImage) -> bool:
    adapter = adapter_for(step)
    if adapter is None:
        return False
    return bool(adapter.declines(image.but(pillow=False if adapter.takes_pillow else None)))


def _hashed(image: LazyImage) -> bytes | None:
    return LazyImage.of(image.array()).origin(hash_pixels=True).pixels


def _signature(step: Any, release: Release) -> str:
    if isinstance(step, ViewingStep):
        key = _network_keys(step)[release]
        own: Any = step
        if hasattr(step, 'margin'):
            return repr((key, own.margin, own.square, own.on_empty))
        fill = own.fill if own.mode == 'blank' else own.mode
        return repr((key, fill, own.dilate, own.feather, own.on_empty))
    name, settings = type(step).__name__, dict(vars(step))
    if identity.is_ours(type(step)) and name in _ATTRIBUTES:
        settings = {key: getattr(step, key) for key in _ATTRIBUTES[name]}
        if 'pad_val' in settings:
            settings['pad_val'] = _fill(step.pad_val, release)
    elif name == 'TorchVisonTransformWrapper':
        name = f'torchvision/{type(step.t).__name__}'
    settings.pop('transforms', None)
    inner = [_signature(one, release) for one in _children(step)]
    text = f'{name}{sorted(settings.items())}{inner}'
    if isinstance(step, DeviceTransform):  # its own signature may hold that of its base
        return step.signature().replace(DeviceTransform.signature(step), text)
    return text


def _fill(value: Any, release: Release) -> np.ndarray:
    """A fill from 0 to 255 was known by its three nearest bytes, and in 0.1.0 so was any other."""
    values = np.ravel(value).astype(np.float64)
    if release is Release.FIRST or 0 <= values.min() <= values.max() <= 255:
        values = np.rint(values).clip(0, 255)
        return np.resize(values, 3).astype(np.uint8) if len(values) in (1, 3) else values
    return values


def _network_keys(step: Any) -> dict[Release, str]:
    """What each release knew the step's network and settings by."""
    if step not in _keys:
        if isinstance(step, Segmenting):
            reduction: tuple = step.threshold, step.class_id
            settings = *reduction, step.keep
        else:
            settings = step.score_thr, step.class_id, step.keep, step.max_candidates, step.iou_thr
            reduction = *settings, step.box_format
        network = step.network
        layers = identity.layers_fingerprint(network.module, network.file, _layer_code)
        view = step.resize_shape, step.mean.tolist(), step.std.tolist(), step.to_rgb
        first = repr((step.name, layers, (*view, step.interp.name), settings))
        adapter = identity.fingerprint(step.adapt)
        second = repr((first, network.fingerprints[1], reduction, adapter, bool(step.amp)))
        _keys[step] = {Release.FIRST: first, Release.SECOND: second}
    return _keys[step]


def _layer_code(classes: Iterable[type]) -> Iterable[bytes]:
    """As ``identity.layer_code``, with our own networks' files as they were."""
    texts: dict[str, bytes] = {}
    for cls in classes:
        nearest = next(filter(identity.is_ours, cls.__mro__), None)
        for base in cls.__mro__:
            for file in _FILES.get(base.__name__, ()) if base is nearest else ():
                texts[file] = zlib.decompress(base64.b64decode(_TEXTS[file]))
            texts.update(identity.method_files(base))
    return texts.values()


# Files of 0.2.0, after zlib and base64; 0.1.0 had the first as demo/networks.py. None is run.
# One hash took in the user's weights and then these bytes, so no hash of them can take their place.
_TEXTS = {
    'cropnet/first.py': """
eNqdVltv2zYUftevOPOLqVTRamcdCgMu1q7NNiBJgSbFHoxAoSVaJiyRGknVyy7/fYcX3dImCGYgsXku37nyHM5ms7ega1pV8PmK
mQTMnkEtC1bhL2rAKMqFBo4cKgqgQTavqNZ8x5mCLc0PWylYOpvNominZA1ZtmtNq1iWAa8bqQzqCmmo4VLoKAo0bpgyUlbaK5n7
houyU3gr7ntBI1W+nxxSIdJdK3ILSCugGs49SF0zUXJ0xocQdN5RzS4t4YGQYiXXRt13cpcf33+4uA7uWDsdQ4go+u2Xq4+fPsAa
lq9eRVFUsB1k20rmB8JF0xq9Ai4wS7I1oxOi84K5A2ouYjh9g2DpNfujZcJwWq0iwE8uxRdZtTYcFEOBn5GwLAJyD5rAWQeZQEOL
AhO2XiSw5VSvz2mlWezgFMPsi6khMrKRWNY7avL9lVQ12gn4sWN8YhefreWK5mx9o1oWxxjvTz45IWdMZZjhtmIkjlwvwHtWS9tB
BBEuHSv2sc1shyEYdw55lu+tmjYaruBPOMO/X/Hvd8y6Iyx6QiVLbrTvLYvm0p5xwU2WEc2qXQJHXph9l+LXCYo0w/kHl/Ir7E/v
jf3otmGKxGmPE/csh6VRb+N+wQnUXJDlyUnFvrAqsXA7qcCd0AIoKkpGnMX4djCAfqWFPIZi+pgvMG2kF7GfaX1CM20ZGsDy0h0m
OYEl1iRwAsV9xfEEyfo0UbS+/cUbssGGOfFB3YZMad9CuRl3jP3EU//b5mnvg1cFYw28AH3gTeL++wz5s2OiK/1VTxvK1ZFrRrwv
j1rfM1pMroKTTwC7fREPrYCmjlQVoRN4TUuGV8/PiBsmtFSu/mPC0Aeuiq7YXnEooMunDc8631dzNYnfa6e0aZgoiE+Gp21OF7ej
Au0YtcPQGgo6jWxGPfe1sbbZrFYIMjVoU/oYxgM73hsfdU4N2ZyneB2YamRFDSOdpC9Yqve0YZvl6jb2BOyUgtfrxSiGMFGmMH2h
esC4q8GAmbhtsp5veYUjl6r5c4fJNStxTmMMpB/fw0S58WuJAl7s03yP6wXvo2DmKNUBaXB3V5pMszLDGXN3t4KXrnMw0Ti84bhn
yo4g+59rENI7/eSQCdgrzEyOc72ghmaNYo2SOdO2qxwD/nGjBitgv54zer4CenAPupjWYTml25ZXBQnkx29CWEnjxg9ea1o3lb0l
uGKDo75GKzsXkDI3Tnzu3Eeh0YVxwxhFxq6FJRVvVgm8HK4Q3zlQWA+A03YOLeUxv6mGabFJfaDnpouLAd2m+tCNunFwSefqG1v5
MO7cKptiuTQ7ldQa6zoGI7TI33J3bGXIC936QeLTrQ0+icgmAA+NOHLdOj2Guh3KfhA4avAdplrcP2sgAfy7NfgXSJzuKol3Gu9a
x1vbp0VH7oHw8ijZ2Bqfp1suqLrPciW1zgIjO3Kzz3yiiP8KZhPvxABVttibdvb4bax5WUtekBj3o5PsBbFetvvJEjnEa514zDjV
bY0aL+wr6PvA7GlOZCTxcPD8Pa9Gns9XXXAJeIa1i9QFnDoX/n3mjHkX3q5ksoqHMXMuWxUeXMX4kYaJwqHvnqsCzpYQJtBT75Tn
DIOwUnFnv55sfjwtfpxQ7PFsOSHZoyf9j/3YYhNuxuTR7gklIJ27HaZHi5M4+g8XnNHA
""",
    'cropnet/model.py': """
eNqFVl1v2zYUffevuPNDJQ0K12TIiwEPS5q0DdCkQJNgD0EgMfKVRIQiNZJK6rX977sUJfmjHibAsEUeXl6ee86l5/P5XY3Q6BVK
cDV34AwXygIHrfCoqLlSNGOxalA57oRWoNC9avOcAlcrEM5Cg86Igs3n89msNLqBLCs71xnMMhBNq40jqNJhuR0whZYSi36E8adi
BN7i3x2qAgPIrVuhqnHuTK1ns+G36pp2DdyCaschp01R77wwpVjZqX4XLj36fYjb0GkqoZDhC5cdJ/C4xzm3eN2fZw8ZKNpG+YE9
kMFKWGfWI+768u7L1bvbFK4/X1x+uh2Ozhgao40dUfeWV3jph8b5geIJUfKCchRo9wFMd67t3ASUuqKKZLocgfsZ6bJEg6thuhTG
unHq6sPN5y+XKVxgo29DwbUJr/c36Gaz2Z/D6jgcJ5kVklsLtw2X0kPiEZssZkAPKeIM/HuQVsNbCzfwFX6nz0f6/EVl6geOp4Fw
ADbr15+ZyoZI/nkVK1cvwOt10KWl4/QKDOeQ+IKSTfgVth7/Ub/SzmoNTjRIRDmouXyhX44CiYaoZ2OyYdcVlqRgoYTLstiiLNNx
a6EcLOH4JB1jh4HTBI7+gBsyzCZZ27Vo4oRNgfoQw8Lkv7k8F4qb9UR/vFOMDa13o0sHIZBbIc8rl5FTM+I5z33SrobCaGuPaLXR
3i/k2AtRIIOT01MQxEalNCVxkO8h9ALOLMV+RwHOfWJ5Do4/90wuKIFCq1JUKZCF8jwqhUTWrhdBsOsozxlcUeU762l/Qd9Vpg38
E/Q7FvT/KzEltRKFg+9A2iZSueNZa7A1ukBrtZmmfVGoQv7rQJEmG7O9XX4KmGwKS4DRfhR5ciZ76oRcxX7fmNoWLgdMAoI0aqla
jlNfi6fuSZknQBrG8UyH9xgcjCYrtXnlZpXVWj/HGXfUZKXMrPgHvZ56rrYH42zhO2ZKIvUdYgGuayU+hMZ4h4pO9ZgO/PfInqDt
6UBUbxGbQpZCjaKq3WAHOnyI/PD2kdmat6GwwcA0ObWiOOyRTpHinThJCtGe6qNABRE3tIM+/MPxI/xC9tvUj0xA9G3aZ7wjrXI/
7KK3/Fi7mq6Db3vxf+zp0TL4IEi11DRIOCya4h9O8GTxCMvl/vm28kW6FdWwZrY18p5RJ0HTaskdxmH+AE/+DlpGT0LSXcM9S9tt
JFw1Yx+55vb5St/Hm/tsq3n4Gx+5Av2CRvLWd9E8J7mvNu0jdI/9liIUUFsriE22bVLeSeftUoqvVPioob2jjYMHE21b64m7oh7k
2Q9Y3pA4SaTj/f/gjfR4wLPkAghon83O4p3qO9P1Gg2TD9HmIFFfpOMddNVRhlvobTII/wbig3FIjuHWTHai9f41aIkW+nPTtqhW
cSk1d3Ec0noTNkyY7Zo4gd9gGP++M86olE0bN0Itj5Mk2TBa6IZEiln44zUyO2y4AEn9omfOc/iT+r5FpItoAcdv38KvENJSLfOC
iIcQSfJj9i9FOkv0
""",
    'networks/configured.py': """
eNqNVk1v3DYQvetXTLYHSYBCxD30sIACOLVbFIjTonFPhqFwpZGWtUQKJBV30+a/d/ghreTYaPew4lLDmTfzHmd2t9tdShgGgx0o
TYsGLdRKtqIDboCDsTimBiTaR6UfGNweETR2wlgt0IBqQVgDplYjwmESfUO/2W63S5JWqwGqqp3spLGqQAyj0ha4lMpyK5Q0SRL3
lAnW9jQK2c2Wl/K0WFil62MwGgaUnZA4m/3o0RbxeSVqu7VjEe5pPnDz69X1+48FXGHLp95+dNifHCHzqXa4zXzoHTd4xS2/7pGM
YgiParaQMubMGGqt9HL0D8M7vHZb8X3Lazopzs6FqTS2qFHWmCRJg63bCjRkg2qw37tq5PD6LRyU6vcJ0Gfk9gglFY+1xq2DZQ7C
nRbSWE7uwmZBPGr4x9n+RpbvxQPmgL1BSFPvSyNlK71LhrIxj4L8ZSkbT2kBKTvxoQ+L+PzTKJnmObHZAPG5ySBzXnLKo+65MZEX
qmVz46BkUjJaTD3mIQ0Syy1/oGK8+/l3KgjVyjjp2SOegGss4PEoqMr0G3wupEb1SFA1jlrVaAzpll5KwqEH3guDhiXe8y825uWF
jJ0jTmk636uOVFs4xXMgxWMd9g/qrxjcEfuZqkhZmsWCViq6vrSk/8Nk0YQk3MegtSRfs/eXZMZaR3m6ivq7ciAlGRhQd0iXRbK5
CMGx476qhBS2qjKDfVt4UvaOQM//ByVxFXMaUWc5W47kyyuSgWOGKPesCtOKPnJzPu+551SzlUqzdufBl38741f6K7FLrsCdZ/CT
L1qgVkjKiFLTwpKSvPnX/YfLm+uU7c5A6rYjmQYZMHcDzkDWYNNQsSAn6U79B8zNW/d5AXdsZ54AHnj5/2lsguQrrvvW17UIy5l7
SjTsEnwWQllVNdSUtsy41x3aLG2op1RrLad5gG2fML1EnUO5RRNa2HNuAoRv9s9wznh8ZdbdkKnPqH05qhih8h0+O8Neb1MjeAan
z57qEdot88MhOzfpbJMMoVnk3yr9yHUT1R86wj5cSXaLkpLwF4Ea4n5d0nPQZ7Ju8LOoEV6V0V/c2AN8B0r2p017+WTVJ7DY9yQN
+0JiVMds42qlDfEFKW87jSTzaGOOfMS77/f3ZzM3BZxePBs0DipvU7rTLutu89vUvMcqDI4yu2BvCqCvFYeGDxTO+bt7MqqyAS0X
slWlj5i7+kLlRe+x3S8+aNwRp87HOk80RDP9C8g8UCHHyZqS2qyNueUF+HpHBGV85tvLTe23Cm03daFjqLs391vlBBNXPU83zbD6
IbtTbiQvDjy9Pgvl/gUszla1XY206JEwxNOBiot7eAsXYQbGF/6R4WjKC3z9Q+6kIdw/D/Xg1WFENyjRbLIijTXVPGrN0rteyu7b
TpvGjrX0k7ltId1J1Ou55ebbalyxdCUlNdEcLiFzhdpieqZOefKkRHeeWT/8Sufh4JdOdErHrbAsoOcHKpnfCst8HcDjuE/+Bfug
XBY=
""",
}
