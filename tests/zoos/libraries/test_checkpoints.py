"""A checkpoint of mmseg's or mmdet's knows its crop network too."""

import pytest

from mmgpuaug.errors import UsageError

from ...support import build
from .test_crops import CROP, LABELS, RESIZE, config, shapes  # noqa: F401


@pytest.mark.parametrize('library', LABELS)
def test_another_crop_network_stops_a_test(shapes, tmp_path, library):  # noqa: F811
    def runner(level, **changes):
        crop = dict(CROP, model=dict(type='BrightNet', level=level))
        steps = [crop, LABELS[library], RESIZE]
        return build(config(library, shapes, tmp_path, steps, **changes))

    trainer = runner(60, **{'train_cfg.max_epochs': 1, 'train_dataloader.dataset.indices': 2})
    trainer.train()
    trainer.save_checkpoint(str(tmp_path), 'trained.pth')
    with pytest.raises(UsageError, match="CropBySeg's network is not the one"):
        runner(61, load_from=str(tmp_path / 'trained.pth')).test()
