import pytest

from .support import mend_stocks_hue


@pytest.fixture(autouse=True)
def stock_takes_a_negative_hue(monkeypatch):
    mend_stocks_hue(monkeypatch)
