import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmpretrain.evaluation import Accuracy, SingleLabelMetric

from mmgpuaug.engine.metrics import STREAMING_METRICS

from ..support import python

LEVELS = [
    0.0,
    0.1,
    0.3,
    0.5,
    0.7,
    1.0,
]  # few, so that scores tie with each other and with thresholds
THRESHOLDS = st.lists(st.sampled_from([None, *LEVELS]), min_size=1, max_size=3, unique=True).map(
    tuple
)
METRICS = st.one_of(
    st.tuples(st.just(Accuracy), st.fixed_dictionaries(dict(thrs=THRESHOLDS, topk=st.sampled_from([1, (1, 2), (3,)])))),
    st.tuples(
        st.just(SingleLabelMetric),
        st.fixed_dictionaries(dict(
            thrs=THRESHOLDS,
            average=st.sampled_from(['macro', 'micro', None]),
            items=st.sampled_from([('precision', 'recall', 'f1-score', 'support'), ('recall',)]),
        )),
    ),
)  # fmt: skip


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    METRICS,
    st.integers(0, 999),
    st.sampled_from([3, 7, 300]),
    st.sampled_from([torch.float32, torch.float16, None]),
)
def test_the_streaming_metrics_equal_stock(metric, seed, classes, dtype):
    generator = torch.Generator().manual_seed(seed)
    scores = torch.tensor(LEVELS)[torch.randint(len(LEVELS), (23, classes), generator=generator)]
    samples = [
        dict(
            gt_label=torch.randint(3, (1,), generator=generator),
            pred_label=row.argmax()[None],
            num_classes=classes,
        )
        | (dict(pred_score=row.to(dtype)) if dtype else {})
        for row in scores
    ]
    results = []
    for cls in (metric[0], STREAMING_METRICS[metric[0]]):
        built = cls(**metric[1])
        for start in range(0, 23, 1 + seed % 9):
            built.process(None, samples[start : start + 1 + seed % 9])
        results.append(built.evaluate(21))  # the last two are a distributed sampler's padding
    assert results[0] == results[1]


def test_a_topk_beyond_the_classes_fails_at_the_first_batch():
    with pytest.raises(ValueError, match='Top-5 accuracy is unavailable with 3 classes'):
        STREAMING_METRICS[Accuracy](topk=5).process(
            None, [dict(pred_score=torch.ones(3), gt_label=torch.ones(1))]
        )


@pytest.mark.slow
@pytest.mark.processes
def test_memory_is_flat_at_20000_samples_of_21841_classes():
    script = """
import re, torch
from mmengine.evaluator import Evaluator
from mmpretrain.evaluation import Accuracy
import mmgpuaug
status = lambda key: int(re.search(key + r':\\s+(\\d+)', open('/proc/self/status').read())[1])
evaluator = Evaluator([dict(type='StreamingAccuracy', topk=(1, 5)), dict(type='StreamingSingleLabelMetric', average='micro')])
pool, right = torch.rand(40, 21841), torch.zeros(2)
for step in range(500):
    scores = pool.roll(step, 1)
    labels = scores.topk(8).indices.gather(1, torch.randint(8, (40, 1)))
    right += torch.cat([one[0] for one in Accuracy.calculate(scores, labels[:, 0], (1, 5))]) / 500
    if step == 1:
        before = status('VmRSS')
    evaluator.process([dict(pred_score=s, gt_label=t) for s, t in zip(scores, labels)])
ours = evaluator.evaluate(20000)
print(*right.tolist(), ours['accuracy/top1'], ours['accuracy/top5'], ours['single-label/recall_micro'], (status('VmHWM') - before) / 1024)
"""
    top1, top5, *ours, growth = map(float, python('-c', script).stdout.split()[-6:])
    print(f'the peak grew by {growth:.1f} MiB')
    assert ours == pytest.approx([top1, top5, top1], abs=1e-3) and growth < 50
