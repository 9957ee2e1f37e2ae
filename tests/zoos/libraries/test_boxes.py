"""Boxes that NumPy moves are those that mmdet's own methods give."""

import numpy as np
import pytest
import torch
from mmdet.structures.bbox import HorizontalBoxes

from mmgpuaug.zoos.det.boxes import as_stock, movable


def any_move(rng):
    size, matrix = tuple(rng.integers(20, 200, 2).tolist()), np.eye(3, dtype=np.float32)
    matrix[:2] += rng.normal(0, (0.3, 0.3, 20), (2, 3))
    moves = [
        ('rescale_', rng.uniform(0.3, 2, 2).tolist()),
        ('translate_', rng.integers(-60, 60, 2).tolist()),
        ('clip_', size),
        ('flip_', size, str(rng.choice(['horizontal', 'vertical', 'diagonal']))),
        ('project_', matrix),
    ]
    return moves[rng.integers(len(moves))]


@pytest.mark.parametrize('count', [0, 1, 9])
def test_any_chain_of_moves(count):
    rng = np.random.default_rng(count)
    for _ in range(40):
        corners = np.sort(rng.uniform(-20, 150, (count, 2, 2)), axis=1).reshape(-1, 4)
        given, theirs = (HorizontalBoxes(corners, torch.float32) for _ in range(2))
        (ours,), tolerance = movable([given]), 0
        for name, *arguments in (any_move(rng) for _ in range(4)):
            getattr(ours, name)(*arguments)
            getattr(theirs, name)(*arguments)
            tolerance += 1e-3 * (name == 'project_')  # torch sums a product in another order
        inside = ours.is_inside((90, 70))
        assert torch.equal(inside, theirs.is_inside((90, 70))) and type(ours) is not type(theirs)
        ours, theirs = (one.cat([one[inside.numpy()], one]) for one in (ours, theirs))
        torch.testing.assert_close(ours.tensor, theirs.tensor, atol=tolerance, rtol=0)
        assert type(as_stock(ours)) is HorizontalBoxes
        assert np.array_equal(given.numpy(), np.float32(corners))
