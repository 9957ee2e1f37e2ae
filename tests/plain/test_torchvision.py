"""torchvision's steps on waiting images, against torchvision's own from the same seeds."""

import contextlib
import copy
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.models import ResNet18_Weights
from torchvision.transforms import InterpolationMode, v2

from mmgpuaug.lazy import Run, lazy_of, lifted, made, stacked, waiting
from mmgpuaug.lazy.making import executed
from mmgpuaug.lazy.record import Record
from mmgpuaug.lazy.run import host_kernels
from mmgpuaug.loader.pipeline import Fetching
from mmgpuaug.plain.steps import taken_over
from mmgpuaug.plan.randomness import seed_globals

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NEAREST, BILINEAR, BICUBIC = map(InterpolationMode, ('nearest', 'bilinear', 'bicubic'))
VERSIONS = pytest.mark.parametrize('T', [v1, v2], ids=['v1', 'v2'])


@pytest.fixture(scope='module')
def photos(data):
    paths = sorted((data / 'flowers').rglob('*.jpg'))[::37][:6]
    images = [Image.open(path).convert('RGB') for path in paths]
    return [image.resize((image.width // 4, image.height // 4)) for image in images]


@contextlib.contextmanager
def fetching():
    """What a loader sets up round its dataset."""
    run = Run(record=Record())
    run.run_pipeline = Fetching(run)
    with run.active(), taken_over():
        yield run


def both(transform, *inputs, seed=0):
    """Ours, the library's, and the record. Both have used the generators alike."""
    seed_globals(seed)
    theirs, after = transform(*inputs), (torch.rand(1), random.random())
    seed_globals(seed)
    with fetching() as run:
        ours = transform(*inputs)
    assert (torch.rand(1), random.random()) == after
    return ours, theirs, run.record.rows()


def levels(ours, theirs, scale=1.0):
    """The differences, of which ``scale`` is a grey level. The two must be of one kind."""
    ours = made(ours)
    assert type(ours) is type(theirs)
    if isinstance(theirs, Image.Image):
        assert ours.mode == theirs.mode
        ours, theirs = torch.tensor(np.array(ours)), torch.tensor(np.array(theirs))
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return (ours.float() - theirs.float()).abs() / scale


def all_waited(rows):
    return bool(rows) and all(row.runs == 'device' for row in rows)


def to_floats(T):
    return [T.ToTensor()] if T is v1 else [T.ToImage(), T.ToDtype(torch.float32, scale=True)]


# Each with the bound of its mean difference, on PIL images and on bytes.
def steps_of(T):
    return [
        (T.CenterCrop((41, 300)), 0, 0),
        (T.RandomCrop(50, padding=(3, 5), fill=9), 0, 0),
        (T.RandomCrop((150, 40), pad_if_needed=True, padding_mode='edge'), 0, 0),
        (T.Pad([1, 2, 3, 4], padding_mode='reflect'), 0, 0),
        (T.Pad(3, padding_mode='symmetric'), 0, 0),
        (T.RandomHorizontalFlip(), 0, 0),
        (T.RandomVerticalFlip(), 0, 0),
        (T.Resize(45), 0.05, 0.3),
        (T.Resize(64, BICUBIC, max_size=70), 0.05, 0.3),
        (T.Resize((37, 173), NEAREST), 0, 0),
        (T.RandomResizedCrop(48), 0.05, 0.3),
        (T.RandomRotation(40, fill=(200,)), 0.05, 0.05),
        (T.RandomRotation(170, BILINEAR, expand=True), 0.1, 0.1),
        (T.RandomAffine(20, (0.1, 0.2), (0.7, 1.3), (-9, 9, -5, 5), fill=77), 0.05, 0.05),
        (T.RandomAffine(20, interpolation=BILINEAR, center=(10, 20), fill=30), 0.1, 0.1),
        (T.ColorJitter(0.4, 0.4, 0.4), 0.1, 0.1),
        (T.ColorJitter(hue=0.3), 0.1, 0.6),
        (T.Grayscale(), 0.01, 0.05),
        (T.RandomGrayscale(0.7), 0.01, 0.05),
        (T.GaussianBlur((5, 9)), 0.1, 0.1),
        (T.RandomSolarize(100, 0.8), 0, 0),
        (T.RandomPosterize(3, 0.8), 0, 0),
        (T.RandomInvert(0.8), 0, 0),
        (T.RandomEqualize(0.8), 0, 0),
        (T.RandomAutocontrast(0.8), 0.05, 0.05),
        (T.RandomAdjustSharpness(1.8, 0.8), 0.1, 0.5),
        (T.RandAugment(3), 0.3, 0.6),
        (T.TrivialAugmentWide(interpolation=BILINEAR), 0.3, 0.6),
        (T.AutoAugment(fill=128), 0.3, 0.6),
    ]


@VERSIONS
@pytest.mark.parametrize('kind', ['RGB', 'L', 'tensor', 'grey tensor'])
def test_each_step_waits_and_gives_the_librarys_pixels(T, kind, photos):
    failures = []
    for step, *bounds in steps_of(T):
        for seed, photo in enumerate(photos[:3]):
            image = photo.convert('L') if kind in ('L', 'grey tensor') else photo
            image = v1.PILToTensor()(image) if 'tensor' in kind else image
            ours, theirs, rows = both(step, image, seed=seed)
            assert all_waited(rows) and lazy_of(ours) is not None, (step, rows)
            if (error := float(levels(ours, theirs).mean())) > bounds['tensor' in kind]:
                failures.append((step, seed, error))
    assert not failures


def presets(T):
    crop, end = [T.RandomResizedCrop(64), T.RandomHorizontalFlip()], [T.Normalize(MEAN, STD)]
    floats = [T.PILToTensor(), T.ConvertImageDtype(torch.float32)]
    return {
        'basic': [*crop, *to_floats(T), *end],
        'trivial': [
            *crop, T.TrivialAugmentWide(interpolation=BILINEAR), *floats, *end, T.RandomErasing(0.7)
        ],
        'on tensors': [
            T.PILToTensor(), *crop, T.RandAugment(), floats[1], *end,
            T.RandomErasing(0.7, value='random'),
        ],
        'late': [
            *to_floats(T), T.Resize(70), T.RandomCrop(64, 4), T.RandomRotation(20),
            T.RandomErasing(1, value=0.5), *end,
        ],
        'simclr': [
            *crop, T.RandomApply([T.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8), T.RandomGrayscale(0.2),
            T.RandomApply(torch.nn.ModuleList([T.GaussianBlur(7)])), *to_floats(T), *end,
        ],
        'validation': [ResNet18_Weights.DEFAULT.transforms(crop_size=64, resize_size=72)],
    }  # fmt: skip


@VERSIONS
@pytest.mark.parametrize('name', presets(v1))
def test_a_recipe_gives_the_librarys_batch(T, name, photos):
    transform = T.Compose(presets(T)[name])
    ours, theirs, rows = zip(
        *(both(transform, photo, seed=seed) for seed, photo in enumerate(photos * 2)), strict=True
    )
    assert all(map(all_waited, rows))
    images = list(map(lazy_of, ours))
    batch = stacked(executed(images, host_kernels), [image.tensor for image in images])
    errors = levels(batch, torch.stack(theirs), 1 / 255 / max(STD))
    assert errors.mean(dim=(1, 2, 3)).max() < 1 and batch.is_contiguous()
    assert torch.allclose(batch, torch.stack(ours), atol=1e-5)


class Blur:
    """As SimCLR's users write it."""

    def __call__(self, image):
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))


def random_compose(T, rng):
    """Steps that spread one level's difference over many come only first, where there is none."""
    steep = ('Solarize', 'Posterize', 'Equalize', 'Augment')
    steps = [step for step, *_ in steps_of(T) if type(step).__name__ != 'Grayscale']
    gentle = [step for step in steps if not any(name in type(step).__name__ for name in steep)]

    def some(depth=0):
        if depth > 1 or rng.random() < 0.7:
            return rng.choice([*gentle, T.Lambda(lambda one: v2.functional.vertical_flip(one))])
        kind = rng.choice([T.Compose, T.RandomApply, T.RandomChoice, T.RandomOrder])
        return kind([some(depth + 1) for _ in range(rng.randint(1, 2))])

    middle = [rng.choice(steps), *(some() for _ in range(rng.randint(0, 3)))]
    at, conversion = rng.randint(1, len(middle)), [T.PILToTensor()]
    conversion += rng.choice([[], [T.ToPILImage(), Blur(), T.PILToTensor()]])
    middle[at:at] = conversion
    middle.insert(
        rng.randint(at + len(conversion), len(middle)), T.ConvertImageDtype(torch.float32)
    )
    ends = [T.Normalize([0.5], [0.25]), T.RandomErasing(value=rng.choice([0, 'random'])), gentle[5]]
    return T.Compose(middle + rng.sample(ends, 3))


@VERSIONS
def test_random_composes_give_the_librarys_samples(T, photos):
    waited = 0
    for seed in range(60):
        transform = random_compose(T, random.Random(seed))
        ours, theirs, rows = both(transform, photos[seed % len(photos)], seed=seed)
        waited += all_waited(rows)
        assert levels(ours, theirs, 4 / 255).mean() < 1, (seed, transform)
    assert waited > 10


@pytest.mark.parametrize(
    'before, kind',
    [
        ([], Image.Image),
        ([v2.PILToTensor()], torch.Tensor),
        ([v2.ToImage()], tv_tensors.Image),
        ([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)], tv_tensors.Image),
        ([v2.ToImage(), v2.ToPureTensor()], torch.Tensor),
        ([v2.ToImage(), v1.RandomHorizontalFlip(1)], torch.Tensor),
    ],
)
def test_a_users_step_gets_real_pixels_and_later_steps_wait_again(before, kind, photos):
    seen = []

    def look(image):
        seen.append((np.array(image), type(image)))
        return image

    transform = v2.Compose([v2.RandomCrop(40), *before, look, v2.RandomVerticalFlip(1)])
    ours, theirs, rows = both(transform, photos[0])
    assert seen[0][1] is seen[1][1] is kind and np.allclose(seen[0][0], seen[1][0], atol=1e-6)
    assert [row.runs for row in rows] == ['workers'] * (len(rows) - 1) + ['device']
    assert 'reads the pixels' in rows[-2].why and lazy_of(ours) is not None
    assert levels(ours, theirs).max() < 1e-6


def test_a_step_that_reads_no_pixels_makes_none(photos):
    steps = [v1.Resize(30), lambda image: image.convert('RGB'), v1.ToTensor()]
    ours, theirs, rows = both(v1.Compose(steps), photos[0])
    assert [row.runs for row in rows] == ['device', 'workers', 'device']
    assert rows[1].why == 'it reads no pixels' and levels(ours, theirs, 1 / 255).mean() < 0.05


@VERSIONS
def test_subclasses_patched_methods_and_hooks_run_as_written(T, photos, monkeypatch):
    class Mine(T.RandomHorizontalFlip):
        def forward(self, image):
            return image.rotate(10)

    patched, hooked = T.RandomInvert(), T.CenterCrop(50)
    patched.forward = lambda image: image.rotate(20)
    hooked.register_forward_hook(lambda step, given, image: image.rotate(30))
    monkeypatch.setattr(T.Pad, 'forward', lambda self, image: image.rotate(40))
    ours, theirs, rows = both(T.Compose([Mine(), patched, hooked, T.Pad(3)]), photos[0])
    assert not levels(ours, theirs).any() and {row.runs for row in rows} == {'workers'}


@VERSIONS
@pytest.mark.parametrize(
    'steps, why',
    [
        (lambda T: [T.Resize(30, InterpolationMode.HAMMING)], 'hamming'),
        (lambda T: [T.Pad(-2)], 'negative'),
        (lambda T: [*to_floats(T), T.ColorJitter(0.5, 0.5)], 'bytes alone'),
        (lambda T: [*to_floats(T), T.Pad(2, 0.5)], '256 levels'),
        (lambda T: [*to_floats(T), T.RandomErasing(1, value='random'), T.Resize(9)], 'Erasing'),
        (lambda T: [T.PILToTensor(), T.ConvertImageDtype(torch.int16)], 'int16'),
    ],
)
def test_what_has_no_kernel_is_the_librarys_and_the_record_says_why(T, steps, why, photos):
    ours, theirs, rows = both(T.Compose(steps(T)), photos[0])
    assert why in rows[-1].why and levels(ours, theirs).max() < 1e-5


@VERSIONS
@pytest.mark.parametrize(
    'steps',
    [
        lambda T: [T.RandomCrop(999)],
        lambda T: [T.Normalize(MEAN, STD)],
        lambda T: [T.PILToTensor(), T.Normalize(MEAN, STD)],
        lambda T: [*to_floats(T), T.Normalize(MEAN, (1, 0, 1))],
        lambda T: [*to_floats(T), T.Normalize((0, 0), (1, 1))],
        lambda T: [T.CenterCrop(4), T.GaussianBlur(23)],
        lambda T: [T.Pad(2, fill=(1, 2))],
        lambda T: [T.PILToTensor(), T.RandomRotation(9, BICUBIC)],
    ],
)
def test_what_the_library_refuses_raises_its_error(T, steps, photos):
    transform = T.Compose(steps(T))
    with pytest.raises((TypeError, ValueError, RuntimeError)) as theirs:
        transform(photos[0])
    with fetching(), pytest.raises(theirs.type):
        transform(photos[0])


@VERSIONS
@pytest.mark.parametrize('filter', [NEAREST, InterpolationMode.NEAREST_EXACT])
def test_a_label_map_that_is_resized_as_an_image_keeps_the_librarys_values(T, filter):
    rng, waited = np.random.default_rng(0), 0
    for _ in range(25):
        labels = torch.from_numpy(
            rng.integers(256, size=(1, *rng.integers(20, 200, 2)), dtype='u1')
        )
        step = T.Resize((2 * rng.integers(10, 100, 2)).tolist(), filter)
        for image in (labels, v1.ToPILImage()(labels)):
            ours, theirs, rows = both(step, image)
            waited += all_waited(rows)
            assert not levels(ours, theirs).any()
    assert waited > 30


@pytest.mark.parametrize('mode', ['RGBA', 'P', 'I;16', '1'])
def test_other_modes_are_left_to_the_library(mode, photos):
    image = photos[0].convert('L' if mode == 'I;16' else 'RGB').convert(mode)
    ours, theirs, _ = both(v1.Compose([v1.RandomCrop(30), v1.ToTensor()]), image)
    assert type(ours) is torch.Tensor and torch.equal(ours, theirs)


@pytest.mark.parametrize('as_tensor', [False, True])
def test_masks_and_boxes_are_the_librarys_while_the_pixels_wait(as_tensor, photos):
    fill = {Image.Image: (9, 99, 199), tv_tensors.Image: (9, 99, 199), 'others': 255}
    dtypes = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, 'others': None}
    with warnings.catch_warnings(action='ignore'):
        steps = [
            v2.RandomZoomOut(fill, (1, 1.5)), v2.RandomIoUCrop(), v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.RandomRotation(20, fill=fill)]), v2.Resize((48, 56)),
            v2.ColorJitter(0.3), v2.SanitizeBoundingBoxes(), v2.ToImage(), v2.ToDtype(dtypes, True),
        ]  # fmt: skip
    for seed, photo in enumerate(photos):
        size = photo.size[::-1]
        boxes = [[5, 5, 40, 30], [20, 10, 60, 50]]
        target = dict(
            boxes=tv_tensors.BoundingBoxes(boxes, format='XYXY', canvas_size=size),
            masks=tv_tensors.Mask(torch.randint(2, (2, *size), dtype=torch.uint8)),
            labels=torch.tensor([3, 4]),
        )
        image = tv_tensors.Image(photo) if as_tensor else photo
        with warnings.catch_warnings(action='ignore'):
            ours, theirs, rows = both(v2.Compose(steps), image, target, seed=seed)
        assert all_waited(rows) and lazy_of(ours[0]) is not None
        assert levels(ours[0], theirs[0], 1 / 255).mean() < 1
        for key in target:
            assert not levels(ours[1][key], theirs[1][key]).any()


def test_a_wrapper_of_views_has_both_wait_on_one_source(photos):
    base = v1.Compose(presets(v1)['simclr'])
    views = v1.Compose([v1.Resize(80), lambda image: [base(image), base(image)]])
    ours, theirs, rows = both(views, photos[0])
    first, second = map(lazy_of, ours)
    assert first.base is second.base
    assert {row.pipeline for row in rows} == {'transform', 'transform 2'}
    for pair in zip(ours, theirs, strict=True):
        assert levels(*pair, 1 / 255 / max(STD)).mean() < 1


@VERSIONS
def test_a_step_that_works_in_place_changes_its_callers_tensor(T, photos):
    def transform(photo):
        image = v1.ToTensor()(photo)
        T.Normalize(MEAN, STD, inplace=True)(image)
        return image

    ours, theirs, _ = both(transform, photos[0])
    assert theirs.min() < 0 and not levels(ours, theirs).any()


def test_the_doors_are_gone_afterwards_and_let_no_other_caller_in(photos):
    classes = v1.Compose, v1.Resize, v2.Transform
    before = [dict(vars(cls)) for cls in classes]
    with taken_over():
        assert type(v1.Compose([v1.Resize(9), v1.ToTensor()])(photos[0])) is torch.Tensor
    assert [dict(vars(cls)) for cls in classes] == before


@pytest.mark.parametrize(
    'use',
    [
        lambda x: x * 2 + x.mean(),
        lambda x: torch.stack([x, x.flip(2)]),
        lambda x: torch.cat(tensors=(x, torch.zeros(1, *x.shape[1:]))),
        lambda x: torch.tensor(np.asarray(x)),
        lambda x: torch.as_tensor(x.numpy()),
        lambda x: torch.tensor(x.tolist()),
        lambda x: tv_tensors.Image(x),
        lambda x: tv_tensors.Mask(x),
        lambda x: v2.functional.vertical_flip(x),
        lambda x: v2.RandomPerspective(p=1)(x),
        lambda x: torch.zeros(x.size()).copy_(x),
        lambda x: (x.mul_(2), x.unsqueeze_(0), x.clone() + x.ndim)[2],
        lambda x: (x.__setitem__(0, 5), x[:2])[1],
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: copy.deepcopy(x),
        lambda x: torch.tensor([len(x), x.size(1), x.dim(), x.numel(), x.is_contiguous()]),
    ],
)
@pytest.mark.parametrize('kind', [torch.Tensor, tv_tensors.Image])
def test_a_datasets_own_code_can_use_a_waiting_tensor(use, kind, photos):
    real = v1.ToTensor()(photos[0].crop((0, 0, 9, 7))).as_subclass(kind)
    stand_in = waiting(lifted(real))
    assert isinstance(stand_in, kind) and stand_in.size() == real.shape and lazy_of(stand_in)
    torch.manual_seed(0)
    ours = use(stand_in)
    torch.manual_seed(0)
    assert not levels(ours, use(real)).any()


def test_calls_that_change_nothing_make_no_pixels(photos):
    image = waiting(lifted(v1.ToTensor()(photos[0])))
    assert image.float().contiguous().cpu().device.type == 'cpu' and lazy_of(image) is not None


def test_a_waiting_pil_image_can_be_drawn_on_and_keeps_its_info(photos):
    def edit(image):
        ImageDraw.Draw(image).line((0, 0, 20, 20), 255)
        image.load()[3, 4] = image.getpixel((9, 9))
        return ImageOps.exif_transpose(image)

    exif = Image.Exif()
    exif[0x0112] = 6
    for mode in ('RGB', 'L'):
        image = photos[0].convert(mode)
        image.info['exif'] = exif.tobytes()
        ours, theirs, _ = both(v1.Compose([v1.RandomCrop((30, 40)), edit, v1.Pad(1)]), image)
        assert theirs.size == (32, 42) and not levels(ours, theirs).any()
