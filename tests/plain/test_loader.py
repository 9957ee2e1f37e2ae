"""``mmgpuaug.DataLoader`` beside torch's: its batches, its seeds, and the user's own code."""

import collections
import copy
import dataclasses
import functools
import inspect
import io
import itertools
import pickle
import random
import types
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import ImageDataset, create_loader
from torch.utils import data as torch_data
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder, folder
from torchvision.transforms import v2
from torchvision.transforms.functional import ten_crop

import mmgpuaug
from mmgpuaug.plain.finishing import placed
from mmgpuaug.plan.randomness import seed_globals

from ..fake_codec import fake_codec, write_kinds

Pair = collections.namedtuple('Pair', 'image label')
TO_INPUT = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4, 0.5, 0.6], [0.2] * 3)]  # fmt: skip
# Crops and flips move whole pixels, so these give the library's very values.
FIXED = v2.Compose([v2.CenterCrop(24), *TO_INPUT])
SHIFTED = v2.Compose([v2.Pad([0, 0, 6, 4]), FIXED])
DRAWN = v2.Compose([v2.RandomCrop(24), v2.RandomHorizontalFlip(), *TO_INPUT])


class Own(torch_data.Dataset):
    """A dataset of the user's. ``build`` makes a sample of an image and its index."""

    def __init__(self, root, build, load=mmgpuaug.open_image):
        self.paths, self.build, self.load = sorted(root.glob('*/*')), build, load

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.build(self.load(self.paths[index]), index)


@dataclasses.dataclass(frozen=True)
class Frozen:
    images: torch.Tensor
    note: str = 'kept'


class Custom:
    def __init__(self, samples):
        self.images = torch.stack([image for image, _ in samples])
        self.first = samples[0][0]


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
        assert ours.is_contiguous() or not theirs.is_contiguous()
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(theirs, collections.abc.Mapping):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(theirs, Frozen | Custom | types.SimpleNamespace):
        assert_same(vars(ours), vars(theirs))
    else:
        assert np.array_equal(ours, theirs)


def both(dataset, *args, epochs=1, ours=(), **kwargs):
    """Asserts that our loader gives torch's batches, and uses the global generator alike."""
    found = []
    for kind in (torch_data.DataLoader, functools.partial(mmgpuaug.DataLoader, **dict(ours))):
        torch.manual_seed(3)
        loader = kind(dataset, *args, **kwargs)
        found.append([[list(loader) for _ in range(epochs)], torch.rand(1)])
    assert_same(found[1], found[0])
    return loader


def from_the_same_seeds(loader):
    """Asserts that a pass in order gives the dataset's own samples from their seeds."""
    first = loader.first_key()
    for number, (ours, indices) in enumerate(zip(list(loader), loader.batch_sampler, strict=True)):
        samples = []
        for row, index in enumerate(indices):
            seed_globals(first._replace(batch=number).sample_seed(row))
            samples.append(loader.dataset[index])
        assert_same(ours, loader.collate_fn(samples))


def in_place(image, index):
    tensor = FIXED(image)
    tensor[:, :4] = index
    return tensor.mul_(2)


def opened(path):
    return Image.open(path).convert('RGB')


SAMPLES = {
    'alone': (lambda image, i: FIXED(image), 8),
    'dict': (lambda image, i: dict(x=FIXED(image), name=f'n{i}', box=np.full(4, i), w=0.5), 8),
    'named': (lambda image, i: Pair(FIXED(image), i), 8),
    'nested': (lambda image, i: (i, collections.OrderedDict(views=[FIXED(image), v2.CenterCrop(8)(FIXED(image))])), 16),
    'twice': (lambda image, i: [FIXED(image)] * 2, 16),
    'bytes': (lambda image, i: v2.Compose([v2.CenterCrop(9), v2.PILToTensor()])(image), 8),
    'with a grey one': (lambda image, i: (v2.Compose([v2.CenterCrop(9), v2.PILToTensor()])(image.convert('L')), FIXED(image)), 8),
    'asks the shape': (lambda image, i: (x := FIXED(image), x.shape[-1], image.size), 8),
    'reads the result': (lambda image, i: (x := FIXED(image), x.mean(), np.asarray(x).max(), x.numpy()[0]), 0),
    'edits the result': (in_place, 0),
    'edits some': (lambda image, i: FIXED(image) if i % 3 else in_place(image, i), 5),
    'stacks views': (lambda image, i: torch.stack([FIXED(image), SHIFTED(image)]), 16),
    'stacks views, and edits some': (lambda image, i: torch.stack([SHIFTED(image), FIXED(image) if i % 3 else in_place(image, i)]), 10),
    'edits a stack': (lambda image, i: (x := torch.stack([FIXED(image), SHIFTED(image)]), len(x[0].zero_()) if i % 2 else len(x)), 8),
    'ten crops': (lambda image, i: v2.Compose([v2.CenterCrop(30), v2.Lambda(lambda x: torch.stack([*map(FIXED, ten_crop(x, 26))]))])(image), 80),
    'reads the image': (lambda image, i: (np.asarray(image)[:2, :2].copy(), FIXED(image.rotate(180))), 8),
    'needs exact types': (lambda image, i: {Image.Image: FIXED}[type(image)](image) if i % 2 else {tv_tensors.Image: -1}[type(x := FIXED(image))] * x, 0),
    'hands its memory on': (lambda image, i: torch.from_dlpack(torch.utils.dlpack.to_dlpack(FIXED(image))), 0),
    'no image': (lambda image, i: (torch.tensor([i, i]), 'text'), 0),
}  # fmt: skip


@pytest.mark.parametrize('name', SAMPLES)
def test_a_sample_of_any_structure(name, root, on_device):
    build, waiting = SAMPLES[name]
    both(Own(root, build), 3, shuffle=True)
    assert on_device() == waiting


COLLATES = {
    'tuples': (lambda samples: tuple(zip(*samples, strict=True)), 8),
    'filters': (lambda samples: torch_data.default_collate([s for s in samples if s[1] != 3]), 7),
    'stacks': (lambda samples: types.SimpleNamespace(x=torch.stack([s[0] for s in samples], dim=0)), 8),
    'dataclass': (lambda samples: Frozen(torch_data.default_collate(samples)[0]), 8),
    'scales some': (lambda samples: torch.stack([x * 2 if i in (0, 6) else x for x, i in samples]), 6),
    'reads after': (lambda samples: -torch.stack([x * 2 if i in (0, 6) else x for x, i in samples]), 0),
    'another axis': (lambda samples: torch.stack([s[0] for s in samples], 1), 0),
    'mixes': (lambda samples: (x := torch_data.default_collate(samples)[0]) + x.roll(1, 0), 0),
    'edits': (lambda samples: (x := torch.stack([s[0] for s in samples]), x.clamp_(0, 1) is x)[0], 0),
    'own class': (Custom, 0),
}  # fmt: skip


@pytest.mark.parametrize('name', COLLATES)
def test_a_collate_fn_of_the_users(name, root, on_device):
    collate, waiting = COLLATES[name]
    both(Own(root, lambda image, i: (FIXED(image), i)), 4, num_workers=1, collate_fn=collate)
    assert on_device() == waiting


def test_images_of_several_sizes(root, on_device):
    dataset = Own(root, lambda image, i: (v2.ToImage()(image), image))
    (image, pillow), *_ = next(iter(both(dataset, 4, collate_fn=list)))
    assert type(image) is tv_tensors.Image and type(pillow) is Image.Image and on_device() == 12
    with pytest.raises(RuntimeError, match='stack expects each tensor to be equal size'):
        list(mmgpuaug.DataLoader(Own(root, lambda image, i: v2.ToImage()(image)), 4))
    with pytest.raises(TypeError, match=r"found <class 'PIL\.Image\.Image'>"):
        list(mmgpuaug.DataLoader(ImageFolder(root), 4))


class Wrapper:
    def __init__(self, inner):
        self.held = {'inner': inner}

    def __len__(self):
        return len(self.held['inner'])

    def __getitem__(self, index):
        return self.held['inner'][index]


FOLDERS = {
    'ImageFolder': lambda root: ImageFolder(root, DRAWN),
    'pil_loader': lambda root: ImageFolder(root, DRAWN, str, folder.pil_loader),
    'timm': lambda root: ImageDataset(str(root), transform=DRAWN),
    'wrapped': lambda root: torch_data.Subset(ImageFolder(root, DRAWN) + Wrapper(ImageFolder(root, DRAWN)), range(4, 12)),
    'open_image': lambda root: Own(root, lambda image, i: (DRAWN(image), i)),
}  # fmt: skip


@pytest.mark.parametrize('name', FOLDERS)
def test_files_come_from_the_cache_and_the_dataset_stays_as_it_was(name, root, on_device):
    dataset = FOLDERS[name](root)
    before, get = dict(vars(dataset)), ImageDataset.__getitem__
    loader = mmgpuaug.DataLoader(dataset, 4)
    from_the_same_seeds(loader)
    from_the_same_seeds(loader)
    assert on_device() == 16 and loader.cache.use['hits'] == 8
    next(iter(loader))
    assert type(dataset[0][0]) is tv_tensors.Image and vars(dataset) == before
    assert folder.Image is Image and ImageDataset.__getitem__ is get


@pytest.mark.parametrize('name', ['ImageFolder', 'timm'])
def test_the_cards_decoder_and_windows(name, data, tmp_path, nvimgcodec):
    write_kinds(data, tmp_path, 8)  # their EXIF asks for turns
    with fake_codec() as card:
        from_the_same_seeds(mmgpuaug.DataLoader(FOLDERS[name](tmp_path), 4, decode='device'))
        assert sum(len(call.kinds) for call in card.calls) >= 6
    dataset = torch_data.Subset(FOLDERS[name](data / 'flowers/val'), range(8))
    loader = mmgpuaug.DataLoader(dataset, 4, num_workers=1, cache=False, decode='worker')
    loader.options.shares_plans = False  # as beside a card
    with mock.patch.object(loader.ring, 'receive', wraps=loader.ring.receive) as receive:
        from_the_same_seeds(loader)
    whole = sum(
        np.asarray(opened(path)).nbytes for path in sorted(data.glob('flowers/val/*/*'))[:8]
    )
    assert 0 < sum(call.args[1] for call in receive.call_args_list) < whole / 3


@pytest.mark.parametrize('load', [opened, lambda path: v2.functional.pil_to_tensor(opened(path))])
def test_the_steps_move_after_a_load_of_the_users(load, root, on_device):
    from_the_same_seeds(mmgpuaug.DataLoader(Own(root, lambda image, i: DRAWN(image), load), 4))
    assert on_device() == 8


def test_timms_other_modes_and_an_edit_between_epochs(root):
    both(ImageDataset(str(root), input_img_mode='L', transform=v2.Compose([v2.CenterCrop(9), v2.ToImage()])), 4)  # fmt: skip
    both(ImageDataset(str(root), input_img_mode=None, transform=lambda image: image.format), 4)
    loader = both(ImageFolder(root, FIXED), 4)
    loader.dataset.transform = v2.Compose([v2.CenterCrop(5), v2.ToImage()])
    assert next(iter(loader))[0].shape == (4, 3, 5, 5)


def test_a_bad_file_is_the_datasets_to_deal_with(root, tmp_path):
    """Its header is sound, so only the decoding, which was put off, finds the fault."""
    (tmp_path / 'a').mkdir()
    for number, path in enumerate(sorted(root.glob('a/*'))):
        content = path.read_bytes()
        (tmp_path / 'a' / path.name).write_bytes(content[:-200] if number == 2 else content)
    both(ImageDataset(str(tmp_path), transform=FIXED), 4)  # it takes the next file
    with fake_codec():
        both(ImageDataset(str(tmp_path), transform=FIXED), 4, ours=dict(decode='device'))
    for options in ({}, dict(collate_fn=Custom, num_workers=1, timeout=60)):
        with pytest.raises(OSError, match='truncated'):
            list(mmgpuaug.DataLoader(ImageFolder(tmp_path, FIXED), 4, **options))


class Stream(torch_data.IterableDataset):
    """Its own iterator, which starts again after its end. Each worker takes a share."""

    def __init__(self, root):
        self.files = [path.read_bytes() for path in sorted(root.glob('*/*'))[:7]]

    def __iter__(self):
        info = torch_data.get_worker_info()
        self.share = self.files[info.id :: info.num_workers] if info else self.files
        self.at = 0
        return self

    def __next__(self):
        self.at = (self.at + 1) % (len(self.share) + 1)
        if not self.at:
            raise StopIteration
        return FIXED(mmgpuaug.open_image(io.BytesIO(self.share[self.at - 1]))), self.at


def test_an_iterable_dataset(root, on_device):
    both(Stream(root), 3, num_workers=2)
    both(Stream(root), 3, drop_last=True)
    assert on_device() == 7 + 6
    both(Stream(root), None)


class Batched(Own):
    def __getitems__(self, indices):
        return self.build(indices, [self.load(self.paths[index]) for index in indices])


KEPT = [torch.ones(2), torch.zeros(2)]
JOINED = {
    'tuple': (lambda ix, images: (torch.arange(8)[ix], [FIXED(one) for one in images]), 5),
    'dict': (lambda ix, images: dict(later=ix + 1, x=[FIXED(one) for one in images]), 5),
    'tensor': (lambda ix, images: torch.eye(8)[ix], 0),
    'a list that it keeps': (lambda ix, images: KEPT, 0),
}


@pytest.mark.parametrize('name', JOINED)
def test_getitems_takes_the_samplers_indices_and_gives_any_batch(name, root, on_device):
    build, waiting = JOINED[name]
    batches = torch.arange(5).split([2, 0, 3])
    both(Batched(root, build), batch_sampler=batches, collate_fn=copy.copy, ours=dict(cache=False))
    assert on_device() == waiting and len(KEPT) == 2


def test_such_a_batch_can_be_verified(root, capsys):
    mmgpuaug.DataLoader(Batched(root, JOINED['tuple'][0]), 2, collate_fn=tuple).verify(images=2)
    assert 'PASS' in capsys.readouterr().out


def test_a_sampler_needs_no_length():
    class Endless(torch_data.Sampler):
        def __iter__(self):
            return itertools.count()

        def __len__(self):
            raise NotImplementedError

    for order in (dict(batch_size=2, sampler=Endless()), dict(batch_sampler=iter([[0, 1]]))):
        assert next(iter(mmgpuaug.DataLoader(range(99), **order))).tolist() == [0, 1]


def mark(worker):
    torch_data.get_worker_info().dataset.target_transform = lambda label: 10 * worker + label


def test_torchs_arguments(root):
    dataset = ImageFolder(root, FIXED)
    options = dict(num_workers=2, worker_init_fn=mark, prefetch_factor=1, persistent_workers=True)
    loader = both(dataset, 3, True, drop_last=True, epochs=2, **options)
    assert (len(loader), len(iter(loader)), loader.batch_size, loader.drop_last) == (2, 2, 3, True)
    assert isinstance(loader, torch_data.DataLoader) and loader.dataset is dataset
    both(dataset, batch_sampler=[[5, 1, 1], [0]])
    both(dataset, 4, sampler=torch_data.WeightedRandomSampler([1] * 8, 6), epochs=2)
    both(dataset, None)
    loader = both(dataset, 4, sampler=torch_data.DistributedSampler(dataset, 2, 1))
    loader.sampler.set_epoch(5)
    assert_same(next(iter(loader))[0], torch.stack([dataset[i][0] for i in loader.sampler]))
    assert_same(list(pickle.loads(pickle.dumps(loader))), list(loader))


def test_it_can_be_built_again_from_its_attributes_as_lightning_does(root, tmp_path):
    options = dict(device='meta', cache='3MB', cache_dir=tmp_path, decode='worker')
    first = mmgpuaug.DataLoader(ImageFolder(root, FIXED), 4, num_workers='auto', **options)
    kinds = mmgpuaug.DataLoader, torch_data.DataLoader
    names = {name for kind in kinds for name in inspect.signature(kind).parameters}
    given = {name: value for name, value in vars(first).items() if name in names}
    again = type(first)(**{**given, 'sampler': range(5), 'batch_sampler': None})
    assert [getattr(again.options, name) for name in options] == [torch.device('meta'), 3_000_000, tmp_path, 'worker']  # fmt: skip
    assert again.auto_workers and len(again) == 2


def test_a_copy_keeps_what_was_set_after_the_loader_was_built():
    loader = mmgpuaug.DataLoader(range(4), 2, num_workers=1, persistent_workers=True, cache=False)
    loader.collate_fn, loader.num_samples = sum, 4
    assert list(loader) == [1, 5]
    for other in (copy.copy(loader), pickle.loads(pickle.dumps(loader))):
        assert list(other) == [1, 5] and other.num_samples == 4 and other.ring is not loader.ring


def test_it_can_take_the_place_of_torchs_inside_timms_create_loader(root, on_device):
    with mock.patch.object(torch_data, 'DataLoader', mmgpuaug.DataLoader):
        options = dict(use_prefetcher=False, num_workers=0, persistent_workers=False)
        loader = create_loader(ImageDataset(str(root)), 24, 8, **options)
        assert next(iter(loader))[0].shape == (8, 3, 24, 24) and on_device() == 8


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(num_workers='many'), "num_workers='many' must be a number, or 'auto'"),
        (dict(device='gpu'), "device='gpu' must be a device"),
        (dict(device='cuda'), "device='cuda' is not available"),
        (dict(cache=16), "^cache=16 must be 'auto', False, or a size"),
        (dict(cache_dir='s3://images'), '^cache_dir=.* a folder on a local disk'),
        (dict(decode='card'), "^decode='card' is not valid"),
        (dict(shuffle=True, sampler=[0]), 'mutually exclusive'),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        mmgpuaug.DataLoader([0], **options)


class Draws(torch_data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])


def draws(seed, epochs=2, **options):
    torch.manual_seed(seed)
    loader = mmgpuaug.DataLoader(Draws(), 2, **options)
    return torch.cat([batch for _ in range(epochs) for batch in loader]).flatten().tolist()


def test_seeds():
    first = draws(0)
    assert first == draws(0) == draws(0, num_workers=2)
    kept = draws(0, 3, num_workers=1, persistent_workers=True)
    assert kept[:12] == first[:12]
    with mock.patch.multiple(torch.distributed, is_initialized=lambda: True, get_rank=lambda: 1, get_world_size=lambda: 2):  # fmt: skip
        other_rank = draws(0)
    every = first + draws(1) + other_rank + kept[12:]
    assert len(set(every)) == len(every)
    own = [draws(n // 2, generator=torch.Generator().manual_seed(n % 2)) for n in range(3)]
    assert own[0] == own[2] != own[1]


def test_a_seed_before_each_epoch_resumes_a_run():
    loader, epochs = mmgpuaug.DataLoader(Draws(), 4, shuffle=True), []
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        epochs.append(next(iter(loader)).tolist())
    assert epochs[0] == epochs[2] != epochs[1]


@pytest.mark.parametrize('steps', [DRAWN, v2.Compose([v2.RandomCrop(24), v2.PILToTensor()])])
def test_a_batch_that_is_kept_is_never_overwritten(steps, root):
    dataset = torch_data.ConcatDataset([ImageFolder(root, steps)] * 4)
    loader = mmgpuaug.DataLoader(dataset, 2, num_workers=1, prefetch_factor=1)
    kept = [(images[1].numpy(), images[1].numpy().copy()) for images, _ in loader]
    assert 0 < len(loader.ring.slots) < len(kept)
    loader.close()
    assert all(np.array_equal(view, copied) for view, copied in kept)


def test_every_tensor_of_a_batch_is_moved():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])
    given = Pair({'a': [torch.ones(1), 'text']}, (Frozen(torch.ones(1)), packed, np.ones(1)))
    (first, text), (frozen, packed, array) = (found := placed(given, torch.device('meta'), False)).image['a'], found.label  # fmt: skip
    assert first.is_meta and frozen.images.is_meta and packed.data.is_meta
    assert packed.batch_sizes.is_cpu and text == 'text' and array is given.label[2]
    assert given.image['a'][0].is_cpu and given.label[0].images.is_cpu


@pytest.mark.gpu
def test_batches_are_on_the_card(root):
    dataset = Own(root, lambda image, i: dict(views=(FIXED(image), FIXED(image)), index=i))
    ours = list(mmgpuaug.DataLoader(dataset, 2, num_workers=2, device='cuda'))
    assert all(one.is_cuda for batch in ours for one in (*batch['views'], batch['index']))
    theirs = torch_data.DataLoader(dataset, 2)
    assert_same(ours, placed(list(theirs), torch.device('cuda'), False))


@pytest.mark.processes
def test_spawned_workers(root, on_device, tmp_path, monkeypatch):
    """They find no OpenMMLab, which also spares them its import."""
    (tmp_path / 'sitecustomize.py').write_text("import sys; sys.modules['mmengine'] = None")
    monkeypatch.setenv('PYTHONPATH', str(tmp_path))
    dataset = ImageFolder(root, DRAWN)
    from_the_same_seeds(mmgpuaug.DataLoader(dataset, 2, num_workers=1, multiprocessing_context='spawn'))  # fmt: skip
    assert on_device() == 8
