"""Label maps go through the image cache, and are read ahead from a server, as images are."""

import shutil

import cv2
import numpy as np
import pytest
from mmengine.dataset import pseudo_collate
from mmengine.registry import DATASETS, DefaultScope

from tests.files.support import Epochs, cached, serving
from tests.support import NO_VALIDATION, our_loader
from tests.support import build as build_runner

from .recipes import small
from .support import BOXES, LOAD, PACKS, Records, assert_same, build, dataset_config, with_stocks
from .test_steps import JITTER


def scribble(results):
    """A user's step that writes into the image and the map."""
    results['img'][:8] //= 2
    results['gt_seg_map'][:8] += 1
    return results


def dataset_of(library, folder):
    load = dict(type='LoadAnnotations', **({'with_seg': True} if library == 'mmdet' else {}))
    steps = [LOAD, load, scribble, dict(type='RandomFlip', prob=0.5), PACKS[library]]
    config = {**dataset_config(library, folder, steps), 'serialize_data': False}
    config['data_prefix'] |= dict(seg='maps') if library == 'mmdet' else {}
    return build(DATASETS, config, library)


def hits_of_an_epoch(loader, plain):
    """Each batch is stock's."""
    loader.cache.use.clear()
    for ours, theirs in with_stocks(loader, plain):
        assert_same(list(ours['data_samples']), theirs['data_samples'])
        assert_same(list(ours['inputs']), theirs['inputs'])
    return loader.cache.use['hits']


@pytest.mark.parametrize('library', ['mmseg', 'mmdet'])
def test_images_and_maps_are_hits_before_a_users_step_until_they_are_edited(collages, tmp_path, library):  # fmt: skip
    folder = shutil.copytree(collages, tmp_path / 'set')
    first, second = sorted((folder / 'maps').iterdir())[:2]
    cv2.imwrite(str(second), cv2.imread(str(second), 0).astype(np.uint16) * 300)
    ours, plain = (dataset_of(library, folder) for _ in range(2))
    loader = cached(our_loader(ours, size=4, collate=pseudo_collate))
    assert [hits_of_an_epoch(loader, plain) for _ in range(3)] == [0, 16, 16]
    cv2.imwrite(str(first), cv2.imread(str(first), 0)[::-1])
    assert hits_of_an_epoch(loader, plain) == 15

    first.unlink()
    with pytest.raises(FileNotFoundError, match=first.name):
        hits_of_an_epoch(loader, plain)


@pytest.mark.parametrize('options', [{}, dict(with_seg=False), dict(with_mask=False)])
def test_panoptic_maps_are_hits_and_their_masks_are_sparse(
    collages, tmp_path, panopticapi, options
):
    coco, records = build(DATASETS, dataset_config('mmdet', collages, []), 'mmdet'), []
    for index in range(4):
        record, path = coco.get_data_info(index), str(tmp_path / f'{index}.png')
        labels = cv2.imread(str(collages / f'maps/{index}.png'), 0)
        cv2.imwrite(path, np.dstack([labels * 0, labels * 0 + 1, labels]))  # the id is 256 + label
        record['instances'] = record['instances'][:index]
        segments = [dict(id=256 + k, category=k, is_thing=k <= index) for k in range(1, 9)]
        records.append(record | dict(seg_map_path=path, segments_info=segments))

    def require_sparse(results):
        assert 'gt_masks' not in results or results['gt_masks'].is_sparse
        return results

    steps = [LOAD, dict(type='LoadPanopticAnnotations', **options), *JITTER]
    with DefaultScope.overwrite_default_scope('mmdet'):
        ours, plain = (Records(records, [*steps, *last, PACKS['mmdet']]) for last in ([require_sparse], []))  # fmt: skip
    loader = cached(our_loader(ours, size=4, collate=pseudo_collate))
    assert [hits_of_an_epoch(loader, plain) for _ in range(2)] == [0, 8]


def test_a_servers_maps_are_fetched_with_its_images_and_once(collages, tmp_path):
    for path in (*collages.glob('images/*'), *collages.glob('maps/*')):
        shutil.copy(path, tmp_path)
    cfg = small('ADE20K', collages, tmp_path / 'run', gpuaug=dict(cache='100MB'), **NO_VALIDATION)
    cfg.train_cfg, cfg.train_dataloader.sampler = dict(by_epoch=True, max_epochs=2), dict(type='DefaultSampler')  # fmt: skip
    cfg.train_dataloader.dataset.serialize_data, cfg.default_hooks.checkpoint = False, None
    runs = Epochs(), Epochs()
    build_runner(cfg, runs[0]).train()
    with serving(tmp_path) as server:
        runner = build_runner(cfg, runs[1])
        for info in runner.train_dataloader.dataset.data_list:
            for key in ('img_path', 'seg_map_path'):
                info[key] = f'{server.url}/{info[key].rpartition("/")[2]}'
        runner.train()
    assert runs[1].count('fetched') == [16, 0] and server.most_at_once > 4
    assert runs[0].count('hits') == runs[1].count('hits') == [0, 16]
    assert_same(*(run.images for run in runs))
    assert_same(*([one.gt_sem_seg for one in run.samples(True)] for run in runs))


def test_a_mosaics_other_images_are_fetched_together(collages):
    mixing = [dict(type='Mosaic', img_scale=(64, 64)), PACKS['mmdet']]
    inner = {**dataset_config('mmdet', collages, [LOAD, BOXES]), 'serialize_data': False}
    dataset = build(DATASETS, dict(type='MultiImageMixDataset', dataset=inner, pipeline=mixing), 'mmdet')  # fmt: skip
    with serving(collages / 'images') as server:
        for info in dataset.dataset.data_list:
            info['img_path'] = f'{server.url}/{info["img_path"].rpartition("/")[2]}'
        next(iter(our_loader(dataset, size=1, collate=pseudo_collate)))
    assert server.most_at_once > 1 and set(server.requests.values()) == {1}
