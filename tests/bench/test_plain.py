"""The benchmarks of plain PyTorch's route, on a few images."""

from unittest import mock

from benchmarks import plain
from benchmarks.gpu_report.example import example_routes
from mmgpuaug.bench.routes import OURS, STOCK
from mmgpuaug.bench.stopwatch import Speed
from mmgpuaug.bench.training import MODEL_ALONE
from mmgpuaug.plain.finishing import Rows


def test_each_of_our_routes_leaves_its_batches_to_the_kernels(data):
    with (
        mock.patch.multiple(plain, BATCH_SIZE=2, _BATCHES_A_WORKER=2),
        mock.patch.object(plain, 'peer_routes', return_value={}),
        mock.patch.object(Rows, 'tensor', autospec=True, side_effect=Rows.tensor) as finishing,
    ):
        speeds = plain.loader_speeds(data / 'flowers/train', workers=1, rounds=1)
    assert {recipe: list(routes) for recipe, routes in speeds.items()} == {
        plain.BASIC: [plain.TORCH, plain.OURS, plain.LATER],
        plain.RAND_AUGMENT: [plain.TORCH, plain.OURS, plain.FOR_A_CARD],
    }
    assert finishing.call_count == 4 * 2 * 2  # routes, epochs and batches


def test_each_target_is_a_ratio_to_torchs_loader():
    routes = {
        plain.TORCH: Speed(100, 1, 60, 2),
        plain.OURS: Speed(200, 1, 40, 2),
        plain.LATER: Speed(500, 1, 10, 2),
        plain.FOR_A_CARD: Speed(150, 1, 15, 2),
    }
    found = plain.targets({plain.BASIC: routes, plain.RAND_AUGMENT: routes})
    assert [target[1:] for target in found] == [(2, 1.5), (5, 4), (2, 2.5), (4, 3)]


def test_the_example_is_timed_by_each_route(data):
    routes = example_routes(data / 'flowers', batch_size=2, workers=1, batches=2)
    workers = {name: route().workers for name, route in routes.items()}
    assert workers == {MODEL_ALONE: 0, STOCK: 1, OURS: 1}
