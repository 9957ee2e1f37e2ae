import pickle
from fractions import Fraction
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmpretrain.structures import DataSample, MultiTaskDataSample

from mmgpuaug.preprocessor.columns import Columns, for_sending, to_columns

VALUES = [
    lambda i: i,
    lambda i: f'{i}.jpg',
    lambda i: (i, 2.5),
    lambda i: None if i % 2 else 'horizontal',
    lambda i: Fraction(i, 3),
    lambda i: np.float32(i),
    lambda i: np.array(i),
    lambda i: np.full((3, 3), i, np.float32),
    lambda i: np.arange(i),
    lambda i: np.ones(2, 'u1' if i % 2 else 'f8'),
    lambda i: torch.arange(i),
    lambda i: torch.tensor(i / 2),
    lambda i: torch.full((2, 2), i).T,
    lambda i: torch.ones(i, 4),
    lambda i: torch.ones(2, dtype=torch.int8 if i % 2 else torch.float32),
    lambda i: torch.ones(1) if i % 2 else 7,
    lambda i: DataSample(gt_label=torch.tensor([i]), metainfo=dict(task=i)),
]


def described(value):
    if isinstance(value, DataSample | MultiTaskDataSample):
        groups = value.items(), value.metainfo_items()
        return type(value), [{key: described(one) for key, one in group} for group in groups]
    array = isinstance(value, torch.Tensor | np.ndarray)
    return (
        (type(value), value.dtype, value.shape, value.tolist()) if array else (type(value), value)
    )


def sent(samples):
    return pickle.loads(ForkingPickler.dumps(for_sending(samples))).values()


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(VALUES), st.booleans()), max_size=4),
    st.integers(1, 4),
    st.booleans(),
)
def test_samples_arrive_as_they_left(fields, count, unlike):
    samples = [DataSample() for _ in range(count)]
    for i, sample in enumerate(samples):
        for number, (make, meta) in enumerate(fields[unlike and i == 1 :]):
            sample.set_field(make(i), f'k{number}', field_type='metainfo' if meta else 'data')
    expected = list(map(described, samples))
    arrived = sent(samples)
    assert list(map(described, arrived)) == expected
    arrived[0].extra = 1
    assert ['extra' in sample for sample in arrived] == [True] + [False] * (count - 1)


def test_the_usual_samples_travel_as_columns_and_a_subclass_as_itself():
    class Own(DataSample):
        pass

    def usual(cls, i):
        return cls(metainfo=dict(img_path=f'{i}.jpg', matrix=np.eye(3))).set_gt_label([i] * i)

    tasks = [MultiTaskDataSample(a=usual(DataSample, i)) for i in range(3)]
    assert isinstance(to_columns(tasks).fields['a'], Columns)
    assert [sample.a.gt_label.tolist() for sample in sent(tasks)] == [[], [1], [2, 2]]
    own = [usual(Own, i) for i in range(3)]
    assert to_columns(own) is own
    with pytest.raises(AttributeError, match='already a metainfo field'):
        sent([usual(DataSample, 1)])[0].img_path = 'as in stock'
