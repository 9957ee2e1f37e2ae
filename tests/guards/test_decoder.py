"""What `decode='auto'` chooses, and what is said of a wait. The runs are real, and the times given."""

import contextlib
import multiprocessing
import os
import threading
import time
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pytest
import simplejpeg
import torch

from mmgpuaug.files import EncodedImage, nvcodec
from mmgpuaug.loader.decoding import Trial
from mmgpuaug.loader.parcel import Effort
from mmgpuaug.loader.receiving import Receiver
from mmgpuaug.tuning import choice, decoder_check, pace
from mmgpuaug.tuning.decoder import settle_auto
from mmgpuaug.tuning.pace import Feed, Outlook, Pace

from ..fake_codec import KINDS, fails_on_grey, fake_codec
from ..loader.support import CPU, file_loader, model_input
from ..support import Watch, bright_crop, build, flower_config, free_port, hook, log_of
from .test_workers import ROOMY, guarded

pytestmark = pytest.mark.usefixtures('nvimgcodec')
ADVICE = 'training waits for train_dataloader'
SINCE = 21  # with one worker, and windows of two steps


@dataclass
class Machine:
    """The seconds of each part. By default one worker starves a card that has a JPEG engine."""

    model: float = 0.054
    decoded: Effort = Effort(0.2, 0.2)  # noqa: RUF009
    encoded: Effort = Effort(0.02, 0.02)  # noqa: RUF009
    decoder: Effort = Effort(0.017, 0.003)  # noqa: RUF009
    cores: int = 2
    name: str = 'a card'

    @contextlib.contextmanager
    def timing(self):
        """Every clock that the guard reads gives these times."""
        receive, total, last = Receiver.__call__, np.zeros(4), [self.decoded]

        def received(receiver, message):
            sources = message[0].sources
            last[0] = message[0].effort = self.encoded if any(sources.jpegs) else self.decoded
            return receive(receiver, message)

        def read(meter):
            decoding = self.decoder.seconds * (last[0] is self.encoded)
            step = max(self.model, last[0].seconds, decoding)
            total[:] += step, step - self.model, 0.01, decoding
            return total.copy()

        def timed(decoder, batches, device):
            return len(batches) * np.array(self.decoder)

        with (
            mock.patch.object(Receiver, '__call__', received),
            mock.patch.object(pace.Meter, '_read', read),
            mock.patch.object(decoder_check, '_timed', timed),
            mock.patch.object(choice, 'card_name', return_value=self.name),
            mock.patch.multiple(pace, _WINDOW_STEPS=2, _WINDOW_SECONDS=0),
        ):
            yield


@pytest.fixture
def config(data, tmp_path, jpeg_paths):
    def config(steps=None, workers=1, iterations=24, repeats=1, **options):
        cfg = flower_config(data, tmp_path, steps, workers=workers, samples=(1, 4))
        cfg.gpuaug = {'cache': False, **options}
        files = dict(
            cfg.train_dataloader.dataset, data_root=str(jpeg_paths[0].parents[1]), indices=None
        )
        cfg.train_dataloader.dataset = dict(type='RepeatDataset', times=repeats, dataset=files)
        cfg.train_dataloader.sampler = dict(type='InfiniteSampler')
        cfg.train_cfg = dict(by_epoch=False, max_iters=iterations, val_interval=iterations)
        cfg.default_hooks = dict(checkpoint=dict(type='CheckpointHook', by_epoch=False))
        return cfg

    return config


@dataclass
class Result:
    log: str
    on_card: list  # the iterations whose batches the card has decoded
    inputs: torch.Tensor
    runner: object

    def lines(self, words):
        return [line for line in self.log.splitlines() if words in line]


def run(cfg, machine):
    watch, on_card = Watch(), []

    def note(runner, batch):
        sources = batch.to_upload()[0].sources
        on_card.extend([runner.iter] * (sources.decoder is runner.train_dataloader.routing.decoder))

    with machine.timing():
        limits = replace(ROOMY, cores=machine.cores)
        runner = guarded(cfg, limits, watch, hook(before_train_iter=note))
    return Result(log_of(runner), on_card, torch.cat(watch.inputs(True)), runner)


def test_auto_takes_a_quicker_card_once_and_a_resume_follows(config, card, tmp_path):
    cfg = config(iterations=26)
    cfg.default_hooks.checkpoint.update(interval=19)
    first = run(cfg, Machine(cores=1))
    assert first.on_card == list(range(SINCE, 26)) and not first.lines(ADVICE)
    (line,) = first.lines(f'cpu decodes {", ".join(KINDS)} JPEGs')
    assert 'waited 73% of its time' in line and f'after iteration {SINCE}' in line
    assert 'a step would take 71 ms with it, and 200 ms without' in line
    assert 'num_workers' not in line and not first.lines('decoder in val')
    trial, real = card.calls[0], card.calls[-1]
    assert trial.decoder != real.decoder and len(card.started) == 2 and not card.alive
    assert first.runner.message_hub.get_info('decoder/train')['failed'] == 0
    assert torch.equal(first.inputs, run(config(iterations=26, decode='worker'), Machine()).inputs)

    cfg.update(resume=True, load_from=str(tmp_path / 'iter_19.pth'))
    again = run(cfg, Machine(decoded=Effort(0.001, 0.001)))
    assert again.on_card == first.on_card and len(again.lines('as before, cpu decodes')) == 1
    assert torch.equal(again.inputs, first.inputs[19 * 8 :])
    assert not run(cfg, Machine(name='a card that was not checked')).on_card


def test_auto_stays_with_workers_that_keep_up_and_so_does_a_resume(config, card, tmp_path):
    first = run(config(iterations=22), Machine(decoded=Effort(0.05, 0.05)))
    assert not card.started and not first.on_card and not first.lines('mmgpuaug: train')
    assert 'does not wait' in first.runner.train_dataloader.choices['decode']
    cfg = config(iterations=46)
    cfg.update(resume=True, load_from=str(tmp_path / 'iter_22.pth'))
    again = run(cfg, Machine(cores=4))
    assert not card.started and len(again.lines("num_workers='auto' (4 in place of 1)")) == 1


def test_a_card_with_no_engine_is_left_alone_and_more_workers_are_named(config, card):
    found = run(config(), Machine(decoder=Effort(0.16, 0.15), cores=16))
    assert not found.on_card and len(found.lines("cpu's decoder gains too little")) == 1
    (line,) = found.lines(ADVICE)
    assert "73% of its time. train_dataloader.num_workers='auto' (16 in place of 1)" in line
    assert 'up to 3.7 times as quick' in line


def test_a_wait_that_is_left_after_the_change_is_said_once(config, card):
    cfg = config(repeats=4)
    cfg.train_cfg = dict(by_epoch=True, max_epochs=5, val_interval=9)
    cfg.train_dataloader.sampler = dict(type='DefaultSampler')
    found = run(cfg, Machine(encoded=Effort(0.108, 0.02), cores=8))
    assert found.on_card == list(range(found.on_card[0], 40))
    assert len(found.lines("'auto' (8 in place of 1) would cut a step to 54 ms")) == 1
    (line,) = found.lines(ADVICE)
    assert '50% of its time' in line and 'up to 2.0 times' in line


@pytest.mark.parametrize(
    'options, machine, remedy',
    [
        (dict(decode='worker'), Machine(cores=1), "With gpuaug = dict(decode='auto'), the card"),
        (dict(decode='device'), Machine(decoder=Effort(0.3, 0.3)), 'takes 300 ms a batch'),
        (dict(workers=0), Machine(name='', cores=4), "num_workers='auto' (4 in place of 0)"),
        (dict(), Machine(name='', cores=1), None),
    ],
    ids=['worker', 'device', 'cpu', 'nothing helps'],
)
def test_one_line_names_the_setting_that_would_end_a_wait(config, card, options, machine, remedy):
    lines = run(config(iterations=18, **options), machine).lines(ADVICE)
    assert [remedy in line for line in lines] == [True] * bool(remedy)
    assert bool(card.started) == (options.get('decode') == 'device')


def test_without_the_library(config):
    with mock.patch.object(nvcodec, 'library', return_value=None):
        auto = run(config(iterations=18), Machine(cores=1))
        asked = run(config(iterations=1, decode='device'), Machine())
    assert not auto.on_card and not asked.on_card
    assert [ADVICE in line for line in auto.lines(nvcodec.INSTALL)] == [True]
    assert ['despite' in line for line in asked.lines(nvcodec.INSTALL)] == [True]


def test_an_epoch_that_fills_the_cache_with_the_whole_set_is_not_judged(config, card):
    found = run(config(cache='auto', repeats=8, iterations=20), Machine(cores=4))
    assert not card.started and not found.lines(ADVICE)
    assert 'the image cache keeps' in found.runner.train_dataloader.choices['decode']


def test_the_card_takes_over_from_a_cache_that_holds_a_part(config, card):
    found = run(config(cache='150KB'), Machine(cores=1))
    assert 0 < found.runner.train_dataloader.cache.share < 0.5
    assert found.on_card == list(range(SINCE, 24))
    assert found.runner.message_hub.get_info('decoder/train')['files'] >= 3 * 8


@pytest.mark.parametrize(
    'options, reason',
    [
        (dict(), 'unless training waits'),
        (dict(on_bad_file='skip'), 'since bad files may be skipped'),
        (dict(steps=[bright_crop(), dict(type='Resize', scale=32)]), 'since a network'),
    ],
)
def test_what_is_known_of_auto_before_training(config, options, reason):
    runner = build(config(workers=0, **options))
    loaders = dict(train=runner.train_dataloader, val=runner.val_dataloader)
    with Machine().timing():
        for loader in loaders.values():
            settle_auto(loader)
    assert reason in loaders['train'].choices['decode']
    assert "scores must come from stock's own pixels" in loaders['val'].choices['decode']


def verdict(jpeg_paths, machine, cached=0.0):
    """That of one rank, on a real batch of all the files."""
    loader = file_loader(jpeg_paths, [dict(type='RandomResizedCrop', scale=32)])
    loader.routing.trial = trial = Trial(range(1))
    model_input(loader)
    waited = machine.decoded.seconds - machine.model
    measured = Pace(machine.decoded.seconds, waited, 0.01, 0)
    outlook = Outlook(measured, Feed(1, machine.decoded), machine.cores)
    with machine.timing(), mock.patch.object(loader, 'cache', mock.Mock(share=cached)):
        return choice.judge(loader, outlook, trial.batches, machine.encoded)


def repeats_chroma(kind, file, window, image):
    return simplejpeg.decode_jpeg(file, 'BGR', fastupsample=True)[window]


def scrambles_progressive(kind, file, window, image):
    return image.transpose(2, 0, 1).reshape(image.shape) if 'progressive' in kind else image


def shifts_grey_windows(kind, file, window, image):
    return np.roll(image, 1, 1) if kind == 'grey' and window[0].start else image


@pytest.mark.parametrize(
    'change, refused, words',
    [
        (repeats_chroma, KINDS[:2], 'grey levels from stock on'),
        (scrambles_progressive, KINDS[1:2], 'grey levels from stock on'),
        (shifts_grey_windows, KINDS[3:], 'grey levels from stock on'),
        (fails_on_grey, KINDS[3:], 'failed on'),
        (mock.Mock(side_effect=torch.OutOfMemoryError('no room')), KINDS, 'no room'),
    ],
)
def test_a_kind_that_the_decoder_gets_wrong_stays_in_the_workers(jpeg_paths, card, change, refused, words):  # fmt: skip
    card.change = change
    found = verdict(jpeg_paths, Machine())
    assert found['kinds'] == [kind for kind in KINDS if kind not in refused]
    assert found['is_faulty'] and words in found['why']


@pytest.mark.parametrize(
    'machine, cached, taken',
    [
        (Machine(cores=1), 0, True),
        (Machine(cores=1, decoder=Effort(0.05, 0.16)), 0, False),  # Huffman decoding on the host
        (Machine(cores=8, decoder=Effort(0.05, 0.16)), 0, True),
        (Machine(encoded=Effort(0.19, 0.02)), 0, False),  # the workers wait for their files
        (Machine(), 0.2, True),
        (Machine(), 0.8, False),
    ],
)
def test_the_card_must_be_the_quicker_with_all_that_it_costs(
    jpeg_paths, card, machine, cached, taken
):
    found = verdict(jpeg_paths, machine, cached)
    assert found['kinds'] == KINDS * taken and not found['is_faulty']


def test_other_files_than_jpegs_start_no_decoder(tmp_path, card):
    (tmp_path / 'a.pgm').write_bytes(b'P5 40 40 255 ' + bytes(1600))
    assert 'no plain JPEGs' in verdict([tmp_path / 'a.pgm'], Machine())['why'] and not card.started


def test_the_time_of_a_decoder_counts_its_threads_on_the_host(jpeg_paths, card):
    def huffman():
        while time.thread_time() < 0.02:
            pass

    def slow(kind, file, window, image):
        (thread := threading.Thread(target=huffman)).start()
        thread.join()
        return image

    loader = file_loader(jpeg_paths[:1], [])
    loader.routing.trial, card.change = Trial(range(1)), slow
    model_input(loader)
    assert min(decoder_check.check_decoder(loader.routing.trial.batches, CPU).effort) >= 0.02
    assert min(loader.findings.efforts[0][1]) > 0


def as_rank(rank, port, cfg, results):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    os.environ.update(MASTER_ADDR='127.0.0.1', MASTER_PORT=port, WORLD_SIZE='2')
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    cfg.update(launcher='pytorch', env_cfg=dict(dist_cfg=dict(backend='gloo')))
    # The first rank spends the second's wait inside its own step.
    machine = Machine() if rank else Machine(model=0.2, decoded=Effort(0.19, 0.19))
    with fake_codec() as card:
        card.change = fails_on_grey if rank else card.change
        found = run(cfg, machine)
    kinds = sorted(found.runner.train_dataloader.routing.device_kinds)
    results.put((rank, found.on_card, kinds, len(found.lines('the workers decode grey JPEGs'))))


@pytest.mark.processes
def test_ranks_make_one_choice_though_one_waits_and_one_decoder_is_faulty(config):
    context, port = multiprocessing.get_context('fork'), free_port()
    results = context.Queue()
    ranks = [context.Process(target=as_rank, args=(n, port, config(), results)) for n in (0, 1)]
    for rank in ranks:
        rank.start()
    try:
        found = sorted(results.get(timeout=90) for _ in ranks)
    finally:
        for rank in ranks:
            rank.join(10)
            rank.kill()
    assert found == [(rank, list(range(SINCE, 24)), KINDS[:3], 1) for rank in (0, 1)]


@pytest.mark.gpu
def test_on_a_card_auto_measures_and_the_card_decodes(config):
    """No time is given. One worker decodes slowly enough for any card to be the quicker."""
    real = EncodedImage.decode_window
    slowly = lambda *arguments: (time.sleep(0.02), real(*arguments))[1]  # noqa: E731
    with mock.patch.object(EncodedImage, 'decode_window', slowly):
        runner = build(config(iterations=80))
        runner.train()
    routing = runner.train_dataloader.routing
    assert routing.device_kinds == set(KINDS), log_of(runner)
    counts = runner.message_hub.get_info('decoder/train')
    assert counts['files'] >= 8 * (80 - routing.device_from) > 0 and counts['failed'] == 0
