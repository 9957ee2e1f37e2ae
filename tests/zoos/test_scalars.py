import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmgpuaug.zoos.mmcv.scalars import choice, clip, uniform

WEIGHTS = st.lists(st.integers(0, 9), min_size=1, max_size=4).filter(any)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(WEIGHTS, st.integers(1, 30), st.integers(0, 6), st.integers(0, 1 << 31))
def test_it_draws_what_numpy_draws_and_leaves_the_same_state(weights, count, size, seed):
    names, p = [None, 'a', 'b', 'c'][: len(weights)], [one / sum(weights) for one in weights]
    found = []
    for choose in (np.random.choice, choice):
        np.random.seed(seed)
        drawn = choose(names, p=p), choose(np.arange(count), size=size).tolist(), choose(count)
        found.append((*drawn, np.random.rand()))
    assert found[0] == found[1]


NUMBERS = st.integers(-300, 300) | st.floats(-1e6, 1e6)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(NUMBERS, NUMBERS, st.floats(-1e6, 1e6), st.integers(0, 1 << 31))
def test_one_number_is_numpys_and_of_its_type(low, high, value, seed):
    found = []
    for draw, bound in ((np.random.uniform, np.clip), (uniform, clip)):
        np.random.seed(seed)
        numbers = draw(low, high), draw(np.float64(low)), bound(value, low, high), np.random.rand()
        found.append((numbers, list(map(type, numbers)), draw(low, high, 2).tolist()))
    assert found[0] == found[1]


def test_it_refuses_what_numpy_refuses():
    with pytest.raises(ValueError, match='not non-negative'):
        choice(['a', None], p=[1.5, -0.5])
    with pytest.raises(OverflowError):
        uniform(0, np.inf)
