"""Users' steps, pauses and bad files among stock's steps. The same seeds give stock's samples."""

import copy
import random
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from mmengine.dataset import pseudo_collate
from mmengine.registry import DATASETS, TRANSFORMS

from mmgpuaug.files import EncodedImage
from mmgpuaug.lazy.record import Place
from mmgpuaug.zoos.det.masks import SparseMasks
from mmgpuaug.zoos.det.steps import BOX_KEYS
from tests.support import bright_crop, our_loader

from .support import (
    BOXES,
    LOAD,
    MASKS,
    PACKS,
    assert_same_batches,
    build,
    by_both_routes,
    dataset_config,
)
from .test_steps import AFFINE, FILTER, FLIP, KEEP, MIX_UP, MOSAIC, RTMDET

RESIZE = dict(type='RandomResize', scale=(90, 70), ratio_range=(0.6, 1.5), **KEEP)
# The library, the steps after the load step, and those of a mixing dataset round them.
RECIPES = {
    'maps': ('mmseg', [BOXES, RESIZE, dict(type='RandomCrop', crop_size=40, cat_max_ratio=0.75), FLIP, dict(type='PhotoMetricDistortion')], None),
    'masks': ('mmdet', [MASKS, RESIZE, dict(type='RandomCrop', crop_size=(50, 40), recompute_bbox=True), FLIP, dict(type='Pad', size_divisor=16)], None),
    'ssd': ('mmdet', [MASKS, dict(type='Expand', ratio_range=(1, 2)), dict(type='MinIoURandomCrop'), dict(type='Resize', scale=(40, 40)), dict(type='PhotoMetricDistortion')], None),
    'cached': ('mmdet', [MASKS, *RTMDET], None),
    'mixing': ('mmdet', [BOXES], [MOSAIC, AFFINE, MIX_UP, dict(type='YOLOXHSVRandomAug'), FLIP, FILTER]),
}  # fmt: skip


class RefusedError(Exception):
    pass


@TRANSFORMS.register_module()
class UsersStep:
    """Does what its method of that name does."""

    def __init__(self, does):
        self.does = does

    def __call__(self, results):
        return getattr(self, self.does)(results)

    def relabel(self, results):
        if 'gt_seg_map' in results:
            results['gt_seg_map'] = np.where(results['gt_seg_map'] == 5, 2, results['gt_seg_map'])
        if 'gt_bboxes' in results:
            order = np.random.permutation(len(results['gt_bboxes']))
            for key in results.keys() & {'gt_bboxes', 'gt_bboxes_labels', 'gt_masks'}:
                results[key] = results[key][order]
            results['gt_bboxes_labels'] += 1
        return results

    def edit_targets(self, results):
        if 'gt_masks' in results:
            results['gt_masks'].masks[:, ::3] = 1
        for instance in copy.deepcopy(results).get('instances', ()):
            instance['bbox_label'] = 99
        for instance in results.get('instances', ()):
            instance['bbox_label'] += 1
        return results

    def read(self, results):
        results['seen'] = f'{type(results["img"])} {results["img"].shape}'
        return results

    def edit(self, results):
        results['img'][: random.randint(1, 9)] //= 2
        return results

    def replace(self, results):
        return {**results, 'img': np.roll(results['img'], int(torch.randint(9, ())), axis=1)}

    def drop(self, results):
        return None if np.random.random() < 0.25 else results

    def use_cuda(self, results):
        if torch.utils.data.get_worker_info() is not None:
            raise RuntimeError('Cannot re-initialize CUDA in forked subprocess.')
        return self.edit(results)

    def refuse(self, results):
        if np.random.random() < 0.05:
            raise RefusedError
        return results


@TRANSFORMS.register_module()
class CropAsMmdet:
    """Asks a crop network for its window alone, and cuts that out with the libraries' own methods."""

    def __init__(self, network):
        self.network = TRANSFORMS.build(network)

    def __call__(self, results):
        window = left, top, right, bottom = self.network(dict(img=results['img']))['source_crop']
        for key in results.keys() & {'img', 'gt_seg_map'}:
            results[key] = results[key][top:bottom, left:right]
        results['img_shape'] = results['img'].shape[:2]
        if (boxes := results.get('gt_bboxes')) is not None:
            boxes.translate_([-left, -top])
            boxes.clip_(results['img_shape'])
            kept = (boxes.areas > 0).numpy()
            for key in results.keys() & {*BOX_KEYS, 'gt_masks'}:
                results[key] = results[key][kept]
        if 'gt_masks' in results:
            results['gt_masks'] = results['gt_masks'].crop(np.array(window))
        return results


class Retrying:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        try:
            return self.dataset[index]
        except RefusedError:
            return self[(index + 1) % len(self)]


def users(does):
    return dict(type='UsersStep', does=does)


def with_steps(name, folder, *placed):
    """A recipe's library and dataset config, with steps after so many of its own."""
    library, inner, outer = RECIPES[name]
    inner, outer = [[one] for one in (LOAD, *inner)], outer and [[one] for one in outer]
    for place, step in placed:
        groups = [*inner, *(outer or ())]
        groups[place % len(groups)].append(step)
    inner, outer = ([one for group in groups or () for one in group] for groups in (inner, outer))
    pack = dict(PACKS[library], meta_keys=(*PACKS[library]['meta_keys'], 'seen', 'instances'))
    if not outer:
        return library, dataset_config(library, folder, [*inner, pack])
    dataset = dataset_config(library, folder, inner)
    return library, dict(type='MultiImageMixDataset', dataset=dataset, pipeline=[*outer, pack])


@pytest.mark.parametrize('seed', range(8))
@pytest.mark.parametrize('name', RECIPES)
def test_users_steps_at_random_places_give_stocks_batch(collages, name, seed):
    kinds = ['relabel', 'edit_targets', 'read', 'edit', 'replace', 'drop', 'refuse']
    rng = random.Random(f'{name} {seed}')
    chosen = [kinds[seed % len(kinds)], *rng.choices(kinds, k=rng.randint(0, 3))]
    library, config = with_steps(name, collages, *((rng.randrange(99), users(k)) for k in chosen))

    def dataset():
        built = build(DATASETS, config, library)
        return Retrying(built) if 'refuse' in chosen else built

    reading = None if {'read', 'edit', 'replace'} & set(chosen) else ()
    pairs = by_both_routes(library, dataset, passes=2, workers=int(seed == 7), reading=reading)
    assert_same_batches(pairs, 0.5)


@pytest.mark.parametrize('name', RECIPES)
def test_label_only_steps_everywhere_make_no_pixels_and_no_masks(collages, name):
    steps = ((place, users('relabel')) for place in range(9))
    library, config = with_steps(name, collages, *steps)
    loader = our_loader(build(DATASETS, config, library), collate=pseudo_collate)
    with mock.patch.object(SparseMasks, 'masks', property(lambda _: pytest.fail('masks made'))):
        (batch,) = loader
    assert batch.unmade()['inputs'].made is None
    stays = {row.why for row in loader.rows() if row.runs != Place.DEVICE}
    assert stays == {'it reads the files', 'it reads no pixels'}


def test_the_table_names_a_reader_inside_a_mixing_dataset(collages):
    library, config = with_steps('mixing', collages, (3, users('read')))
    loader = our_loader(build(DATASETS, config, library), collate=pseudo_collate)
    list(loader)
    places = {row.step: row.runs for row in loader.rows()}
    assert [places[one] for one in ('Mosaic', 'RandomAffine', 'UsersStep')] == [Place.WORKERS] * 3
    assert [places[one] for one in ('MixUp', 'RandomFlip')] == [Place.DEVICE] * 2


@pytest.mark.parametrize('workers', [0, 1])
@pytest.mark.parametrize('place', [1, 3])
@pytest.mark.parametrize('name', ['maps', 'masks', 'ssd', 'cached', 'mixing'])
def test_a_sample_pauses_for_a_step_of_the_training_process(collages, name, place, workers):
    step = dict(type='RunInPreprocessor', transforms=[users('edit')])
    pairs = by_both_routes(
        *with_steps(name, collages, (place, step)), workers=workers, reading=None
    )
    assert_same_batches(pairs, 0.5)


@pytest.mark.parametrize('name, place', [('masks', 2), ('mixing', 1), ('mixing', 4)])
def test_a_users_step_that_uses_cuda_runs_in_the_training_process(collages, name, place):
    dataset = with_steps(name, collages, (place, users('use_cuda')))
    assert_same_batches(by_both_routes(*dataset, workers=1, reading=None), 0.5)


@pytest.mark.parametrize('name', RECIPES)
def test_boxes_and_masks_follow_a_crop_network_and_keep_their_classes(collages, name):
    crop = bright_crop(margin=0, keep='largest', model=dict(type='BrightNet', level=170))
    library, ours = with_steps(name, collages, (1, crop))
    _, theirs = with_steps(name, collages, (1, dict(type='CropAsMmdet', network=crop)))
    for config in (ours, theirs):  # it magnifies a warp's rounding of grey, and has its own test
        config['pipeline'] = [s for s in config['pipeline'] if s['type'] != 'YOLOXHSVRandomAug']
        config['pipeline'][-1]['meta_keys'] = ('img_shape', 'scale_factor', 'flip')
    assert_same_batches(by_both_routes(library, ours, workers=1, reading=None, oracle=theirs), 0.5)


def test_a_hook_may_keep_a_mixing_datasets_list_and_edit_it_later(collages):
    library, config = with_steps('mixing', collages)
    loader = our_loader(build(DATASETS, config, library), collate=pseudo_collate)
    loader.prepare()  # as the runner does before it calls any hook
    kept = loader.dataset.pipeline
    assert 'seen' not in next(iter(loader))['data_samples'][0]
    kept[-2] = UsersStep('read')
    assert 'seen' in next(iter(loader))['data_samples'][0]


def test_a_cached_mosaic_decodes_each_file_once(collages):
    library, config = with_steps('cached', collages)
    loader = our_loader(build(DATASETS, config, library), size=2, collate=pseudo_collate)
    whole = EncodedImage._decode_whole
    with mock.patch.object(EncodedImage, '_decode_whole', autospec=True, side_effect=whole) as spy:
        sources = [len(batch.unmade()['inputs'].sources) for batch in loader]
    assert sum(sources) > 8 == spy.call_count


def test_a_file_that_cannot_be_decoded_never_enters_a_steps_cache(collages, tmp_path):
    folder = shutil.copytree(collages, tmp_path / 'data')
    content = bytearray((folder / 'images/2.jpg').read_bytes())
    table = content.index(b'\xff\xc4') + 5
    content[table : table + 16] = b'\xff' * 16  # its header is sound, and its Huffman table is not
    (folder / 'images/2.jpg').write_bytes(content)
    library, config = with_steps('cached', folder)

    class Skipping(Retrying):
        def __getitem__(self, index):
            try:
                return self.dataset[index]
            except AssertionError:
                return self[index + 1]

    pairs = by_both_routes(library, lambda: Skipping(build(DATASETS, config, library)), passes=3)
    assert_same_batches(pairs, 0.5)
