import pytest

from mmgpuaug.cli import main
from mmgpuaug.engine.class_names import first_moved

from ..support import build, flower_config, log_of

FLOWERS = ['daisy', 'dandelion', 'roses', 'sunflowers', 'tulips']


@pytest.mark.parametrize(
    'taught, given, moved',
    [
        ('abc', 'abc', None),
        ('abc', 'ab', None),
        ('abc', 'xyz', None),
        ('aba', 'aba', None),
        ('', 'ab', None),
        ('abc', 'bc', ('b', 1, 0)),
        ('ab', 'Ba', ('a', 0, 1)),
        ('ab', 'xyb', ('b', 1, 2)),
    ],
)
def test_only_a_name_at_another_place_is_a_conflict(taught, given, moved):
    assert first_moved(list(taught), list(given)) == moved


def test_a_missing_class_folder_is_reported_beside_each_score(data, tmp_path, capsys):
    (tmp_path / 'val').mkdir()
    for name in FLOWERS[1:]:
        (tmp_path / 'val' / name).symlink_to(data / 'flowers/val' / name)
    cfg = flower_config(data, tmp_path / 'work')
    for loader in (cfg.val_dataloader, cfg.test_dataloader):
        loader.dataset.update(data_root=str(tmp_path / 'val'), indices=4)
    conflict = "'dandelion' is number 1 in {} and number 0 in {}_dataloader"

    trainer = build(cfg)
    trainer.train()
    assert log_of(trainer).count(conflict.format('train_dataloader', 'val')) == 2
    cfg.dump(tmp_path / 'config.py')
    assert main(['doctor', str(tmp_path / 'config.py')]) == 1
    out = capsys.readouterr().out
    assert 'FAIL: In val, the class' in out and ', '.join(FLOWERS) in out

    cfg.load_from = str(tmp_path / 'work/epoch_1.pth')
    tester = build(cfg)
    tester.test()
    assert conflict.format('the checkpoint', 'test') in log_of(tester)
    cfg.test_dataloader.dataset.update(type='ImageListDataset', classes=FLOWERS)
    mended = build(cfg)
    mended.test()
    assert 'scores are wrong' not in log_of(mended)


def test_fine_tuning_on_other_classes_is_no_conflict(data, tmp_path):
    cfg = flower_config(data, tmp_path)
    build(cfg).train()
    cfg.load_from = str(tmp_path / 'epoch_1.pth')
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.dataset.classes = FLOWERS[::-1]
    runner = build(cfg)
    runner.train()
    assert 'Epoch(val)' in log_of(runner) and 'scores are wrong' not in log_of(runner)
