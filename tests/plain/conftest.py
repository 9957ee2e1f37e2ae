from unittest import mock

import pytest
from PIL import Image

from mmgpuaug.plain.finishing import Rows

from ..support import photo_paths


@pytest.fixture(scope='module')
def root(data, tmp_path_factory):
    """Eight small photographs in two classes. One is grey, and one is a PNG."""
    root = tmp_path_factory.mktemp('images')
    for number, path in enumerate(photo_paths(data, 8)):
        (root / 'ab'[number % 2]).mkdir(exist_ok=True)
        image = Image.open(path).resize((64 + number, 48)).convert('L' if number == 2 else 'RGB')
        image.save(root / 'ab'[number % 2] / f'{number}.{"png" if number == 5 else "jpg"}')
    return root


@pytest.fixture
def on_device():
    """How many images the training process has finished from a plan."""
    counts, tensor = [], Rows.tensor

    def counted(rows, done):
        counts.append(len(rows.forms))
        return tensor(rows, done)

    with mock.patch.object(Rows, 'tensor', counted):
        yield lambda: sum(counts)
