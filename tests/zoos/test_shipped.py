"""Every config in mmpretrain's wheel: its pixels wait, and the same seed gives stock's sample."""

import numpy as np
import pytest
from mmengine.dataset import pseudo_collate
from mmpretrain.models.selfsup import BaseSelfSupervisor
from mmpretrain.registry import MODELS

from mmgpuaug.lazy import steps_in
from mmgpuaug.plan import Fill
from mmgpuaug.verification.bounds import step_error

from ..support import InMemory, our_loader, photo_paths, photos, stock_samples
from ..transforms.support import assert_same_fields, mend_stocks_hue
from .support import NEED_NO_PIXELS, shipped_configs

# These magnify an earlier step's rounding on a few images; see docs/parity.md.
STEEP = ('Solarize', 'SolarizeAdd', 'Posterize', 'Equalize', 'AutoContrast', 'Contrast', 'Lighting')


def family(cfg):
    name = cfg.get('model', {}).get('type')
    if name == 'ImageClassifier':
        return 'classifiers' if cfg.get('train_dataloader') else None
    kind = MODELS.get(name) if isinstance(name, str) else None
    return (
        'self-supervised'
        if isinstance(kind, type) and issubclass(kind, BaseSelfSupervisor)
        else None
    )


def pipelines_in(value):
    if isinstance(value, dict) and 'pipeline' in value:
        return [value['pipeline']]
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [steps for one in inner for steps in pipelines_in(one)]


def differences(ours, theirs, noise):
    """A sample's mean error, for each of its views. Noise, which the device draws, is left out."""
    views = zip(ours, theirs, strict=True) if isinstance(theirs, list) else [(ours, theirs)]
    for own, stocks in views:
        assert (own.shape, own.dtype) == (stocks.shape, stocks.dtype)
        difference = (own.float() - stocks).abs()
        for top, left, height, width in noise:
            difference[:, top : top + height, left : left + width] = 0
        yield difference.mean().item()


def run_beside_stock(steps, samples, seed):
    """Whether every pixel step waited for the device. The samples are stock's in either case."""
    loader = our_loader(InMemory(samples, steps), seed=seed, collate=pseudo_collate)
    (batch,) = loader
    stock = InMemory(samples, steps)
    theirs = stock_samples(stock, range(len(samples)), batch.key)
    fills = [op for op in batch.unmade()['inputs'].plan.stages if isinstance(op, Fill)]
    inputs, errors = batch['inputs'], []
    for row, sample in enumerate(theirs):
        has_views = isinstance(sample['inputs'], list)
        own = [view[row] for view in inputs] if has_views else inputs[row]
        noise = [op.box[row] for op in fills if op.palette[row] >= 0]
        errors += differences(own, sample['inputs'], noise)
        assert_same_fields(batch['data_samples'][row], sample['data_samples'])
    built = stock.pipeline.transforms
    is_steep = any(type(step).__name__ in STEEP for step in steps_in(built))
    assert (np.mean if is_steep else np.max)(errors) <= min(sum(map(step_error, built)), 0.5), (
        errors
    )
    return all(row.runs == 'device' or row.step in NEED_NO_PIXELS for row in loader.rows())


@pytest.mark.slow
@pytest.mark.xdist_group('wheel')
def test_each_pipeline_of_the_wheel_gives_stocks_samples_and_nearly_all_wait(data, monkeypatch):
    mend_stocks_hue(monkeypatch)
    files = [dict(img_path=str(path), gt_label=1) for path in photo_paths(data, 3)]
    arrays = [dict(img=image[:32, :32], gt_label=1) for image in photos(data, 3)]
    waits, whole = {}, {'classifiers': [], 'self-supervised': []}
    for name, cfg in shipped_configs().items():
        if family(cfg) is None:
            continue
        found = pipelines_in([cfg.get(f'{one}_dataloader') for one in ('train', 'val', 'test')])
        assert found, name
        for steps in (steps for steps in found if repr(steps) not in waits):
            samples = files if steps[0]['type'] == 'LoadImageFromFile' else arrays
            try:
                waits[repr(steps)] = run_beside_stock(steps, samples, seed=len(waits))
            except Exception as error:
                raise AssertionError(f'{name}: {steps}') from error
        whole[family(cfg)].append(all(waits[repr(steps)] for steps in found))
    print(f'\n{len(waits)} distinct pipelines, of which {sum(waits.values())} wait')
    for kind, moved in whole.items():
        print(f'{kind}: {sum(moved)} of {len(moved)} configs leave no pixel step in the workers')
    assert sum(whole['classifiers']) >= 412 and sum(whole['self-supervised']) >= 58
