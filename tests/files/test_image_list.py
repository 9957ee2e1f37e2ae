import os
import unicodedata
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmgpuaug import UsageError, log
from mmgpuaug.zoos.pretrain.image_list import ImageListDataset

SAMPLES = [('a/1.jpg', 0), ('b/my photo 2.JPG', 1), ('b/café.png', 2)]
CLASSES = ['cat', 'big dog', 'élan']
CLEAN = ''.join(f'{name} {label}\n' for name, label in SAMPLES)


def rows(pattern, labels=range(3)):
    return ''.join(pattern.format(name, labels[label]) + '\n' for name, label in SAMPLES)


def read(folder, content, **options):
    (folder / 'list.txt').write_bytes(content if isinstance(content, bytes) else content.encode())
    dataset = ImageListDataset(data_root=str(folder), ann_file='list.txt', **options)
    infos = map(dataset.get_data_info, range(len(dataset)))
    return [(os.path.relpath(info['img_path'], folder), info.get('gt_label')) for info in infos]


@pytest.mark.parametrize(
    'content',
    [
        CLEAN,
        CLEAN + '\n',
        CLEAN.rstrip(),
        '\n' + CLEAN.replace('\n', '\n   \n'),
        '\ufeff' + CLEAN,
        CLEAN.replace('\n', '\r\n'),
        CLEAN.replace('\n', '\r'),
        CLEAN.replace('/', '\\'),
        *[CLEAN.encode(encoding) for encoding in ('utf-16', 'utf-16-le', 'utf-16-be')],
        *map(
            rows,
            [
                '{}\t{}',
                '{},{}',
                '{}, {}',
                '{};{}',
                '  {}   {} ',
                '"{}","{}"',
                '"{}" {}',
                '{},{},,',
                '{},{}.0',
            ],
        ),
        'path label\n' + CLEAN,
        '# the training set\n# old.jpg 1\n' + CLEAN,
        'sep=;\nFile name;Class ID\n' + rows('{};{}') + ';\n',
        'label,image\n' + rows('{1},{0}'),
        'path,label,notes\n' + rows('{},{},').replace(',\n', ',ok\n', 1),
        '\tpath\tlabel\n' + rows('\t{}\t{}'),
        'path label split\n' + rows('"{}" {} train'),
        'image,diagnosis\n' + rows('{},{}'),
        ',filename,patient,label\n' + rows('7,{},12,{}'),
        rows('{} {}', CLASSES),
        CLEAN.encode('utf-32'),
        *[
            f'{header}\n' + rows('{},{}')
            for header in ('image_id,label', 'ImageId,ClassId', 'id,label', 'IMAGE,LABEL')
        ],
        'id,image_id,file_name,label\n' + rows('7,8,{},{}'),
        'No.,image,label\n' + rows('7,{},{}'),
        'Training images, v1.2,,\n,,\nimage,fold,label\n' + rows('{},9,{}'),
        'Image list\nlabel\timage\n' + rows('{1}\t{0}'),
        'image,label,fold\n' + rows('{},{},0').replace('\n', '\n# images for class 3\n'),
        '# label,image\n' + CLEAN,
        '# path,fold,label\n' + rows('{},9,{}'),
        'path,label\n' + rows('{},{}').replace('\n', '\npath,label\n', 1),
        'path,notes,label\n' + rows('{},"one, two\n\n# three\nx.jpg,y,z",{}'),
        'path,label,notes\n' + rows('{},{},"5 inch'),
        'image,class\n'
        + unicodedata.normalize('NFD', rows('{},{}', CLASSES)).replace('cafe\u0301', 'café'),
    ],
)
def test_a_list_as_typed_or_exported(tmp_path, content):
    assert read(tmp_path, content, classes=CLASSES) == SAMPLES


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.text("ab1 é,;#'-.(", min_size=1, max_size=8), min_size=1, max_size=4),
    st.sampled_from(' \t,;'),
)
def test_any_quoted_name_comes_back(tmp_path_factory, stems, separator):
    names = [f'x{stem}.jpg' for stem in stems]
    content = ''.join(f'"{name}"{separator}{label}\n' for label, name in enumerate(names))
    assert read(tmp_path_factory.mktemp('l'), content) == [
        (name, k) for k, name in enumerate(names)
    ]


def test_names_on_disk_decide(tmp_path):
    decomposed = unicodedata.normalize('NFD', 'café.png')
    for name in (decomposed, 'no extension', 'a,b.jpg'):
        (tmp_path / name).touch()
    expected = [(decomposed, 1), ('no extension', 2), ('a,b.jpg', 0)]
    assert read(tmp_path, 'café.png 1\nno extension 2\na,b.jpg 0') == expected
    assert read(tmp_path, 'café.png 1'.encode('cp1252'), encoding='cp1252') == expected[:1]
    assert read(tmp_path, 'file\r\nno extension\r\n\r\n', with_label=False) == [
        ('no extension', None)
    ]


@pytest.mark.parametrize(
    'line, classes, message',
    [
        ('c.jpg', None, 'not one image file followed by one label'),
        ('c.jpg,1,2', None, 'add a header row'),
        ('c.jpg 1 2', None, 'not one whole number'),
        ('c.jpg 1.5', None, 'not one whole number'),
        ('c.jpg cat', None, 'Add classes='),
        ('c.jpg cta', CLASSES, "Did you mean 'cat'"),
        ('c.jpg CAT', CLASSES, "Did you mean 'cat'"),
        ('label,image', None, 'A list has one header'),
        ('The second part', None, "start a title with '#'"),
        ('c.jpg 2', ['0', '2', '4'], 'could be the class of that name'),
        ('caf\udce9.jpg 1', None, "encoding='cp1252'"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_line(tmp_path, line, classes, message):
    with pytest.raises(UsageError, match=f'list.txt, line 3: .*{message}'):
        read(tmp_path, f'a.jpg 0\n\n{line}\n'.encode(errors='surrogateescape'), classes=classes)


def test_a_row_that_is_commented_out_without_a_space(tmp_path):
    for name in ('a.jpg', 'b c.jpg', 'd.jpg', '#d.jpg'):
        (tmp_path / name).touch()
    content = 'a.jpg 0 # good, like b.jpg 1\n#a.jpg,1\n#b c.jpg 2\n#d.jpg 3\n#e.jpg 4\n'
    assert read(tmp_path, content) == [('a.jpg', 0), ('#d.jpg', 3), ('#e.jpg', 4)]


@pytest.mark.parametrize('first', ['image,label\n', 'image,grading\n', ''])
def test_a_later_header_cannot_make_another_column_the_label(tmp_path, first):
    with pytest.raises(UsageError, match='A list has one header'):
        read(tmp_path, f'{first}a.jpg,1\nimage,fold\nb.jpg,4\n')


def test_a_label_column_that_is_only_guessed_is_named(tmp_path):
    with mock.patch.object(log, 'warn_once') as warn:
        assert read(tmp_path, 'image,age\na.jpg,44\n', label_column='age') == [('a.jpg', 44)]
        assert not warn.called
        assert read(tmp_path, 'image,Age\na.jpg,44\n') == [('a.jpg', 44)]
    assert "the column 'age' is read as the label" in warn.call_args[0][0]


def test_columns_can_be_named(tmp_path):
    content = 'A title\nScan,image,label,Severity\n' + rows('{},x.jpg,9,{}')
    assert read(tmp_path, content, path_column='scan', label_column='Severity') == SAMPLES
    with pytest.raises(
        UsageError, match=r"no header with the column\(s\) \['Severty'\].*'Severity'"
    ):
        read(tmp_path, content[8:], label_column='Severty')
    for doubtful in ('image,label,class', 'scan,site,severity'):
        with pytest.raises(UsageError, match=r'line 1: .*path_column='):
            read(tmp_path, f'{doubtful}\n' + rows('{},1,{}'))


def test_a_comment_never_says_which_column_is_the_label(tmp_path):
    with pytest.raises(UsageError, match='line 2'):
        read(tmp_path, '# images for class 3\na.jpg 2 0 1\n')


def test_an_id_is_given_the_ending_of_its_file(tmp_path):
    for name in ('007.JPG', 'a.b.png', 'two.jpg', 'two.png'):
        (tmp_path / name).touch()
    assert read(tmp_path, 'id,label\n007,1\na.b,0') == [('007.JPG', 1), ('a.b.png', 0)]
    assert read(tmp_path, 'id,label\n007,1', with_label=False) == [('007.JPG', None)]
    for name, message in (('two', 'could mean any of'), ('7', 'a file that exists')):
        with pytest.raises(UsageError, match=f'line 3: .*{message}'):
            read(tmp_path, f'id,label\n007,1\n{name},0')


@pytest.mark.parametrize(
    'content, labels, warning',
    [
        (
            'a.jpg 0\nb.jpg -1\nc.jpg 3',
            [0, -1, 3],
            'line 2: label -1 is out of range, as are 1 more',
        ),
        (
            'path,label,notes\na.jpg,0,"see\nb.jpg,1,x"\nc.jpg,2,',
            [0, 2],
            'line 3 looks like a sample',
        ),
    ],
)
def test_what_may_be_meant_is_read_with_a_warning(tmp_path, content, labels, warning):
    with mock.patch.object(log, 'warn') as warn:
        assert [label for _, label in read(tmp_path, content, classes=CLASSES)] == labels
    assert warning in warn.call_args[0][0]


def test_no_list_or_an_empty_one(tmp_path, data):
    with pytest.raises(UsageError, match='lists no images'):
        read(tmp_path, 'path,label\n')
    with pytest.raises(UsageError, match=r'Cannot read .*other\.txt'):
        ImageListDataset(data_root=str(tmp_path), ann_file='other.txt')
    assert len(ImageListDataset(data_root=str(data / 'flowers' / 'val'))) == 150


def test_a_comment_after_the_label(tmp_path):
    content = 'a.jpg 0 # hm\nb.jpg C # sharp\nc.jpg C #unsure\nd.jpg,C #2\n'
    labels = [label for _, label in read(tmp_path, content, classes=['C #2', 'C # sharp', 'C'])]
    assert labels == [0, 1, 2, 0]


def folders(root, names, **options):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    dataset = ImageListDataset(data_root=str(root), **options)
    infos = map(dataset.get_data_info, range(len(dataset)))
    return {os.path.relpath(info['img_path'], root): info.get('gt_label') for info in infos}


@pytest.mark.parametrize(
    'classes, labels',
    [
        (None, (0, 1)),
        (['élan', 'cat'], (1, 0)),
        (['ant', 'cat', 'dog', 'élan'], (1, 3)),
        (['Katze', 'Elch'], (0, 1)),
        (['cat', 'moose'], (0, 1)),
    ],
)
def test_folders_are_matched_by_name_and_hidden_ones_left_out(tmp_path, classes, labels):
    wanted = ['cat/1.jpg', unicodedata.normalize('NFD', 'élan/x/2.jpg')]
    litter = '.ipynb_checkpoints/1.jpg __MACOSX/cat/1.jpg cat/._1.jpg cat/.ipynb_checkpoints/1.jpg'
    names = ' '.join([*wanted, litter])
    root = tmp_path / '.hidden root'
    assert folders(root, names, classes=classes) == dict(zip(wanted, labels, strict=True))
    assert sorted(folders(root, names, with_label=False)) == wanted


@pytest.mark.parametrize(
    'names, classes, message',
    [
        ('cat/1.jpg Dogs/1.jpg', ['cat', 'dogs'], "'Dogs' is not one of.*Did you mean 'dogs'"),
        ('a/1.jpg b/1.jpg', ['x', 'y', 'z'], "'a' is not one of the classes"),
        ('1.jpg', None, 'a folder of its own'),
    ],
)
def test_folders_that_do_not_fit_the_classes_are_refused(tmp_path, names, classes, message):
    with pytest.raises(UsageError, match=message):
        folders(tmp_path, names, classes=classes)
