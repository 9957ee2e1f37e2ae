from unittest import mock

import pytest
import torch

from mmgpuaug import log
from mmgpuaug.kernels import select


@pytest.mark.parametrize(
    'device, interpreted, lines', [('cuda', '0', 1), ('cuda', '1', 0), ('cpu', '1', 0)]
)
def test_one_line_comes_before_the_kernels_are_compiled(monkeypatch, device, interpreted, lines):
    pytest.importorskip('mmgpuaug.kernels.triton')  # with the interpreter, which other tests need
    events = []
    monkeypatch.setenv('TRITON_INTERPRET', interpreted)
    monkeypatch.setattr(log, 'info', events.append)

    def exercise(kernels):
        events.append(type(kernels).__name__)
        return torch.zeros(1, 1, 1, 1)

    with mock.patch.object(select, 'plain_exercise', exercise):
        assert select.triton_problem.__wrapped__(torch.device(device)) == ''
    assert events == [select.COMPILING] * lines + ['ReferenceKernels', 'TritonKernels']
