"""Each op on each kernel set, against Pillow and both versions of torchvision."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

from mmgpuaug.kernels import select_kernels
from mmgpuaug.lazy import LazyImage
from mmgpuaug.lazy.making import executed
from mmgpuaug.plain.pixels import PILLOW, TENSOR_V1, TENSOR_V2

LIBRARIES = {'pillow': (PILLOW, v1), 'v1': (TENSOR_V1, v1), 'v2': (TENSOR_V2, v2)}
FILL = [200, 90, 30]


def fill_for(image):
    lazy = isinstance(image, LazyImage)
    return FILL[: image.pixel.channels if lazy else v1.get_image_num_channels(image)]


def alike(ours, theirs, *arguments):
    return (
        lambda px, image: getattr(px, ours)(image, *arguments),
        lambda F, image: getattr(F, theirs)(image, *arguments),
    )


def resize(size, filter, antialias=True):
    return (
        lambda px, image: px.resize(image, size, filter, antialias),
        lambda F, image: F.resize(image, size, Mode(filter), antialias=antialias),
    )


def rotate(degrees, filter, expand=False, center=None, filled=True):
    def rest(image):
        return expand, center, fill_for(image) if filled else None

    return (
        lambda px, image: px.rotate(image, degrees, filter, *rest(image)),
        lambda F, image: F.rotate(image, degrees, Mode(filter), *rest(image)),
    )


def affine(filter, angle=0.0, translate=(0, 0), scale=1.0, shear=(0.0, 0.0)):
    how = angle, list(translate), scale, list(shear)

    def ours(px, image):
        centre = [side / 2 * (px is PILLOW) for side in image.size[::-1]]
        matrix = v1._get_inverse_affine_matrix(centre, *how)
        return px.affine(image, matrix, filter, fill_for(image))

    return ours, lambda F, image: F.affine(image, *how, Mode(filter), fill_for(image))


# name: (the most mean error against Pillow, and against tensors, our op and theirs). A bound of
# None marks what the library cannot do.
OPS = {
    'shrink-bilinear': (0.1, 0.25, resize([20, 24], 'bilinear')),
    'enlarge-bicubic': (0.1, 0.3, resize([50, 47], 'bicubic')),
    'aliased-bilinear': (0.1, 0.35, resize([20, 24], 'bilinear', False)),
    'aliased-bicubic': (0.1, 0.3, resize([20, 24], 'bicubic', False)),
    'nearest': (0, 0, resize([23, 50], 'nearest')),
    'nearest-exact': (0, 0, resize([23, 50], 'nearest-exact')),
    'rotate-nearest': (0, 0.1, rotate(23.4, 'nearest')),
    'rotate-bilinear': (0.02, 0.1, rotate(-17, 'bilinear')),
    'rotate-unfilled': (0.02, 0.1, rotate(200, 'bilinear', filled=False)),
    'rotate-bicubic': (0.02, None, rotate(28.1, 'bicubic', center=[5, 9])),
    'rotate-expanded': (0.02, 0.1, rotate(33, 'bilinear', expand=True)),
    'quarter-expanded': (0, 0.15, rotate(-90, 'bilinear', expand=True)),
    'half-turn': (0, 0, rotate(180, 'nearest')),
    'affine-nearest': (0, 0.1, affine('nearest', 12.0, (3, -2), 1.2, (8.0, -3.0))),
    'affine-bilinear': (0.02, 0.1, affine('bilinear', 12.0, (3, -2), 0.7, (8.0, -3.0))),
    'shear-x': (0.02, None, affine('bicubic', shear=(14.0, 0.0))),
    'shear-y': (0.02, 0.1, affine('bilinear', shear=(0.0, -11.0))),
    'shift-whole': (0, 0, affine('nearest', translate=(7, 0))),
    'shift-x': (0.02, None, affine('bicubic', translate=(-6.37, 0))),
    'shift-y': (0.02, 0.1, affine('bilinear', translate=(0, 9.81))),
    'shift-away': (0, 0, affine('bilinear', translate=(0, 99.3))),
    'brightness': (0, 0.02, alike('brightness', 'adjust_brightness', 1.37)),
    'contrast': (0, 0.02, alike('contrast', 'adjust_contrast', 0.23)),
    'saturation': (0.25, 0.25, alike('saturation', 'adjust_saturation', 1.71)),
    'no-saturation': (0.1, 0.1, alike('saturation', 'adjust_saturation', 0)),
    'hue': (0.3, 0.02, alike('hue', 'adjust_hue', -0.13)),
    'sharpness': (0.05, 0.05, alike('sharpness', 'adjust_sharpness', 1.83)),
    'grey': (0.1, 0.1, alike('grey', 'rgb_to_grayscale', 1)),
    'grey-thrice': (0.1, 0.1, alike('grey', 'rgb_to_grayscale', 3)),
    'invert': (0, 0, alike('invert', 'invert')),
    'solarize': (0, 0, alike('solarize', 'solarize', 100.5)),
    'posterize': (0, 0, alike('posterize', 'posterize', 3)),
    'autocontrast': (0, 0.05, alike('autocontrast', 'autocontrast')),
    'equalize': (0, 0, alike('equalize', 'equalize')),
    'gaussian': (0.25, 0.25, alike('gaussian_blur', 'gaussian_blur', [23, 5], [1.9, 0.8])),
    'faint-gaussian': (0, 0, alike('gaussian_blur', 'gaussian_blur', [23, 23], [0.1, 0.1])),
    'blur': (
        0.1,
        None,
        (lambda px, x: px.blur(x, 1.3), lambda _, x: x.filter(ImageFilter.GaussianBlur(1.3))),
    ),
}
# The interpreter is slow, so it gets only the ops that take ways of their own through the kernels.
INTERPRETED = {
    ('pillow', 'RGB'): 'rotate-nearest rotate-bicubic shear-y shift-away sharpness',
    ('pillow', 'L'): 'rotate-expanded gaussian grey-thrice',
    ('v1', 'RGB'): 'rotate-bilinear contrast hue',
    ('v2', 'RGB'): 'grey',
    ('v2', 'L'): 'rotate-bilinear contrast',
}


@pytest.fixture(scope='module')
def picture(data):
    """A photograph so small that its edge counts, and that every pixel differs from the next."""
    with Image.open(sorted((data / 'flowers').rglob('*.jpg'))[3]) as file:
        return file.convert('RGB').resize((41, 30))


def errors(backend, library, picture, names):
    """The mean error of each of these ops, which run as the alternatives of one batch."""
    px, F = LIBRARIES[library]
    image = LazyImage.of(np.atleast_3d(picture)[..., ::-1].copy())
    theirs = picture if px is PILLOW else v1.pil_to_tensor(picture)
    images = [OPS[name][2][0](px, image) for name in names]
    made = executed(images, lambda deep: select_kernels(*backend)).result()
    for row, name in enumerate(names):
        wanted = OPS[name][2][1](F, theirs)
        wanted = v1.pil_to_tensor(wanted) if px is PILLOW else wanted
        ours = made.tensor(row).cpu().flip(2).permute(2, 0, 1)
        assert ours.shape == wanted.shape, name
        assert (images[row].pixel.channels, *images[row].size) == wanted.shape
        yield name, (ours.float() - wanted).abs().mean().item()


@pytest.mark.filterwarnings('ignore:Anti-alias option is always applied')
@pytest.mark.parametrize(
    'library, mode', [('pillow', 'RGB'), ('pillow', 'L'), ('v1', 'RGB'), ('v2', 'RGB'), ('v2', 'L')]
)
def test_each_op_gives_the_librarys_pixels(backend, picture, library, mode):
    if backend == ('triton', torch.device('cpu')):
        names = INTERPRETED[library, mode].split()
    else:
        names = [name for name, op in OPS.items() if op[library != 'pillow'] is not None]
    apart = [name for name in names if name.startswith('grey')]  # these change the channels
    batches = [[name for name in names if name not in apart], *([name] for name in apart)]
    found = dict(
        one
        for batch in filter(None, batches)
        for one in errors(backend, library, picture.convert(mode), batch)
    )
    bounds = {name: OPS[name][library != 'pillow'] for name in found}
    assert {name: error for name, error in found.items() if error > bounds[name]} == {}


@pytest.mark.parametrize('kernels', ['cpu', 'reference'])
def test_random_warps_of_images_of_any_shape_are_pillows(picture, kernels):
    rng = np.random.default_rng(0)
    for _ in range(150):
        size, mode = rng.choice([1, 2, 3, 17, 30], 2).tolist(), str(rng.choice(['RGB', 'L']))
        given = picture.crop((0, 0, *size)).convert(mode)
        # Most change only one or two of the six numbers, as the policies' shears and shifts do.
        changed = rng.random(6) < rng.choice([0.15, 0.3, 1])
        data = (np.eye(2, 3).ravel() + changed * rng.normal(0, (0.2, 0.2, 4) * 2)).tolist()
        filter, fill = str(rng.choice(['nearest', 'bilinear', 'bicubic'])), fill_for(given)
        how = Image.Transform.AFFINE, data, Image.Resampling[filter.upper()]
        theirs = np.atleast_3d(given.transform(size, *how, fillcolor=tuple(fill)))
        image = PILLOW.affine(
            LazyImage.of(np.atleast_3d(given)[..., ::-1].copy()), data, filter, fill
        )
        made = executed([image], lambda deep: select_kernels(kernels, torch.device('cpu'))).result()
        errors = np.abs(made.tensor(0).flip(2).numpy().astype(int) - theirs)
        assert errors.max() <= dict(nearest=0, bilinear=1, bicubic=2)[filter], (size, data, filter)
