"""The load step that GpuAugRunner puts in place of ``LoadImageFromFile``."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from mmcv.transforms import LoadAnnotations, LoadImageFromFile
from mmengine import fileio

from .. import log
from .decode import BadFileError, EncodedImage, bad_file, decode_as_stock
from .header import declared_size, jpeg_header
from .pack import PackRawInputs

DEFAULT_MAX_PIXELS = 200_000_000


@dataclass
class LoadOptions:
    """How one dataloader reads its files.

    Attributes:
        on_device: Leave plain JPEGs encoded.
        max_pixels: Refuse a larger image from its header.
        skip: Skip bad files, whatever the stock step's ``ignore_empty`` says.
        skipped: Counts skipped files, a cell per worker, in shared memory. None where no file may
            be skipped.
    """

    on_device: bool = False
    max_pixels: int = DEFAULT_MAX_PIXELS
    skip: bool = False
    skipped: torch.Tensor | None = None


class RawLoader(LoadImageFromFile):
    """Gives the stock step's pixels sooner, and names the file in every error.

    Args:
        stock: The step whose settings it takes.
        defer: Whether nothing looks at the pixels before ``PackRawInputs``.
    """

    def __init__(self, stock: LoadImageFromFile, options: LoadOptions, defer: bool = False) -> None:
        self.__dict__.update(vars(stock))
        self.options, self.defer = options, defer
        self.skips = options.skipped is not None and (options.skip or self.ignore_empty)
        self._local = fileio.get_file_backend('.')  # fileio.get would look it up for each file

    def transform(self, results: dict) -> dict | None:
        try:
            image = self.load(str(results['img_path']))
        except BadFileError as error:
            if not self.skips:
                raise
            log.warn_once(f'skipping {results["img_path"]}: {error.problem}.')
            worker, skipped = torch.utils.data.get_worker_info(), self.options.skipped
            assert skipped is not None
            skipped[worker.id % len(skipped) if worker else 0] += 1
            return None
        results['img'] = image
        results['img_shape'] = results['ori_shape'] = image.shape[:2]
        return results

    def load(self, path: str) -> np.ndarray | EncodedImage:
        data = self._read(path)
        header = jpeg_header(data)
        self._check_size(header.size if header else declared_size(data), path)
        usual = (self.color_type, self.imdecode_backend, self.to_float32) == ('color', 'cv2', False)
        if header is None or not usual:
            image = decode_as_stock(data, path, self.color_type, self.imdecode_backend)
            self._check_size(image.shape[:2], path)
            return image.astype(np.float32) if self.to_float32 else image
        keep = self.options.on_device and data.rfind(b'\xff\xd9') > header.scan  # not truncated
        encoded = EncodedImage(data, header, path, keep)
        # A file can be skipped only while the dataset can still draw another.
        return encoded if self.defer and (keep or not self.skips) else encoded.decode()

    def _read(self, path: str) -> bytes:
        try:
            if getattr(self, 'file_client_args', None) is not None:
                data = fileio.FileClient.infer_client(self.file_client_args, path).get(path)
            elif self.backend_args is None and '://' not in path:
                data = self._local.get(path)
            else:
                data = fileio.get(path, backend_args=self.backend_args)
        except OSError as error:
            raise bad_file(path, error.strerror or str(error)) from error
        if not data:
            raise bad_file(path, 'the file is empty')
        return bytes(data)

    def _check_size(self, size: tuple[int, ...] | None, path: str) -> None:
        if size is not None and size[0] * size[1] > self.options.max_pixels:
            raise bad_file(
                path,
                f'it has {size[1]} x {size[0]} pixels, and gpuaug.max_pixels is '
                f'{self.options.max_pixels:,}',
            )


def upgrade_loaders(pipeline: Any, options: LoadOptions) -> None:
    """Replace the stock load steps of a built pipeline."""
    steps = getattr(pipeline, 'transforms', None) or []
    for position, step in enumerate(steps):
        if type(step) in (LoadImageFromFile, RawLoader):
            rest = [later for later in steps[position + 1 :] if type(later) is not LoadAnnotations]
            defer = bool(rest) and type(rest[0]) is PackRawInputs
            steps[position] = RawLoader(step, options, defer)


def leaf_datasets(dataset: Any) -> Iterator[Any]:
    """The datasets that hold a pipeline, inside any wrappers."""
    members = getattr(dataset, '__dict__', {})  # wrappers may forward attribute lookups
    if 'pipeline' in members:
        yield dataset
    for inner in (*members.get('datasets', ()), members.get('dataset'), members.get('_dataset')):
        if inner is not None:
            yield from leaf_datasets(inner)
