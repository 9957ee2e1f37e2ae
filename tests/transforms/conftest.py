import mmcv
import pytest

from mmgpuaug.compat import openmmlab


@pytest.fixture(autouse=True)
def stock_takes_a_negative_hue(monkeypatch):
    """As it does on NumPy 1, and under our runner."""
    monkeypatch.setattr(mmcv, 'adjust_hue', mmcv.image.adjust_hue)
    openmmlab.mend_hue()
