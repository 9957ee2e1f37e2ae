"""A config that cannot be read gives one message, which names the file and the fault."""

import codecs
import json

import pytest
from mmengine import Config

from mmgpuaug.cli import main
from mmgpuaug.cli.common import read_config
from mmgpuaug.errors import UsageError

from ..conftest import ROOT

FAULTS = [
    ('bad.yaml', b'', 'it is empty'),
    ('bad.yml', b'# only a comment\n---\n', 'it is empty'),
    ('bad.yaml', codecs.BOM_UTF8, 'it is empty'),
    ('bad.yaml', b'- model\n- data\n', 'it holds one list'),
    ('bad.yaml', b'model = dict()\n', 'it holds one str'),
    ('bad.yaml', b'_base_:\nmodel: {}\n', '_base_ is [None]'),
    ('bad.yaml', b'model:\n\ttype: x\n', 'line 2: '),
    ('bad.yaml', 'model: {}'.encode('utf-16'), 'not UTF-8'),
    ('bad.yaml', b'_base_: nowhere.yaml\n', 'nowhere.yaml'),
    ('bad.json', b'', 'line 1 column 1'),
    ('bad.json', b'[]', 'it holds one list'),
    ('bad.json', b'{"model": {},\n}', 'line 2'),
    ('bad.py', b"_base_ = ''\n", "_base_ is ['']"),
    ('bad.py', b'a = 1\nmodel = dict(\n', 'line 2: '),
    ('bad.py', b'a = 1\nmodel = dict(depth=dpeth)\n', "line 2: NameError: name 'dpeth'"),
]


@pytest.mark.parametrize('name, content, words', FAULTS)
def test_the_file_at_fault_is_named_even_among_the_bases(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    (tmp_path / 'top.yaml').write_text(f'_base_: {name}\n')
    for given in (name, 'top.yaml'):
        with pytest.raises(UsageError) as caught:
            read_config(str(tmp_path / given))
        assert f'{name} cannot be read' in str(caught.value) and words in str(caught.value)


@pytest.mark.parametrize('command', ['train', 'test', 'doctor', 'verify', 'offload'])
@pytest.mark.parametrize('name, content', [('a.yaml', ''), ('a.py', ''), ('a.json', '{}')])
def test_each_command_says_that_a_config_is_empty(tmp_path, capsys, command, name, content):
    (tmp_path / name).write_text(content)
    assert main([command, str(tmp_path / name), *['epoch_1.pth'] * (command == 'test')]) == 1
    message = capsys.readouterr().err
    assert message.startswith(f'error: The config {tmp_path / name}') and 'is empty' in message


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    source = ROOT / 'configs/voc/resnet50_1xb16_multilabel.yaml'
    cfg = Config.fromfile(source)
    texts = dict(yaml=source.read_text(), json=json.dumps(cfg.to_dict()), py=cfg.pretty_text)
    for ending, text in texts.items():
        (tmp_path / f'a.{ending}').write_text(text, 'utf-8-sig', newline='\r\n')
        assert read_config(str(tmp_path / f'a.{ending}')).to_dict() == cfg.to_dict()
