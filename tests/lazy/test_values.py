"""Whichever way a step reads its dict, it gets the pixels. Nothing else makes them."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmgpuaug.lazy import LazyDict, LazyImage, peek

from ..support import noise

IMAGE = noise(6, 9, 3)


def results():
    return LazyDict(label=1, img=LazyImage.of(IMAGE).flipped(False, True))


READS = {
    'item': lambda r: r['img'],
    'get': lambda r: r.get('img'),
    'pop': lambda r: r.pop('img'),
    'popitem': lambda r: r.popitem()[1],
    'setdefault': lambda r: r.setdefault('img'),
    'items': lambda r: dict(r.items())['img'],
    'values': lambda r: list(r.values())[1],
    'copy': lambda r: r.copy()['img'],
    'copy.copy': lambda r: copy.copy(r)['img'],
    'deepcopy': lambda r: copy.deepcopy(r)['img'],
    'dict': lambda r: dict(r)['img'],
    'stars': lambda r: {**r}['img'],
    'call': lambda r: (lambda img, **_: img)(**r),
    'update': lambda r: (other := {}, other.update(r), other['img'])[2],
    'or': lambda r: (r | {'a': 1})['img'],
    'reflected or': lambda r: ({'a': 1} | r)['img'],
    'pickle': lambda r: pickle.loads(pickle.dumps(r))['img'],
}


@pytest.mark.parametrize('read', READS.values(), ids=READS)
def test_a_read_gives_a_fresh_writable_array(read):
    before, image = IMAGE.copy(), read(results())
    assert type(image) is np.ndarray and np.array_equal(image, IMAGE[:, ::-1])
    image[:] = 0
    assert np.array_equal(IMAGE, before)


def test_labels_and_copies_make_nothing():
    given = results()
    assert given['label'] == given.get('label') == 1 and 'img' in given and len(list(given)) == 2
    for one in (given, given.copy(), copy.deepcopy(given), given | {'a': 1}):
        assert type(peek(one, 'img')) is LazyImage


def test_a_shallow_copy_shares_its_array_and_a_deep_one_does_not():
    given = results()
    shallow, deep = given.copy(), copy.deepcopy(given)
    given['img'][:] = 7
    assert (shallow['img'] == 7).all() and np.array_equal(deep['img'], IMAGE[:, ::-1])


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.slices(6), st.slices(9))
def test_a_slice_is_numpys(rows, columns):
    found = LazyImage.of(IMAGE)[rows, columns]
    found = found.array() if isinstance(found, LazyImage) else found
    assert np.array_equal(found, IMAGE[rows, columns])
