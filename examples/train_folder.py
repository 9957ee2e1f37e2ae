"""Trains a classifier on FOLDER/train and tests it on FOLDER/val. Each has a folder for each class.

    python examples/train_folder.py FOLDER
    torchrun --nproc-per-node 2 examples/train_folder.py FOLDER

Apart from ``mmgpuaug.DataLoader``, it is an ordinary torchvision script.
"""

import argparse
import os
import time
from pathlib import Path

import torch
from torch import distributed, nn
from torch.utils.data import DistributedSampler, Subset
from torchvision import datasets, models, transforms

import mmgpuaug

TO_INPUT = [
    transforms.ToTensor(),
    transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
]


def train_transform(size: int) -> transforms.Compose:
    augment = [
        transforms.RandomResizedCrop(size),
        transforms.RandomHorizontalFlip(),
        transforms.TrivialAugmentWide(interpolation=transforms.InterpolationMode.BILINEAR),
    ]
    return transforms.Compose(augment + TO_INPUT)


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, images: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    with torch.autocast(images.device.type, torch.bfloat16, enabled=images.is_cuda):
        loss = nn.functional.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('folder', type=Path)
    parser.add_argument('--model', default='resnet50', help="one of torchvision's classifiers")
    parser.add_argument('--size', type=int, default=224)
    parser.add_argument('--batch-size', type=int, default=64, help='for each rank')
    parser.add_argument('--epochs', type=int, default=10)
    parser.add_argument('--workers', type=int, help='by default, as many as fit')
    args = parser.parse_args()

    rank, ranks = int(os.environ.get('RANK', 0)), int(os.environ.get('WORLD_SIZE', 1))
    on_gpu = torch.cuda.is_available()
    device = torch.device(f'cuda:{os.environ.get("LOCAL_RANK", 0)}' if on_gpu else 'cpu')
    if on_gpu:
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    if ranks > 1:
        distributed.init_process_group('nccl' if on_gpu else 'gloo')
    torch.manual_seed(0)

    centre = [transforms.Resize(args.size * 8 // 7), transforms.CenterCrop(args.size)]
    train_set = datasets.ImageFolder(args.folder / 'train', train_transform(args.size))
    val_set = datasets.ImageFolder(args.folder / 'val', transforms.Compose(centre + TO_INPUT))

    sampler: DistributedSampler = DistributedSampler(train_set, ranks, rank)
    own_share = Subset(val_set, range(rank, len(val_set), ranks))
    workers = args.workers
    options: dict = dict(num_workers='auto' if workers is None else workers, device=device)
    train = mmgpuaug.DataLoader(
        train_set, args.batch_size, sampler=sampler, drop_last=True, **options
    )
    val = mmgpuaug.DataLoader(own_share, args.batch_size, **options)

    network = models.get_model(args.model, num_classes=len(train_set.classes))
    network.to(device, memory_format=torch.channels_last)
    model = nn.parallel.DistributedDataParallel(network) if ranks > 1 else network
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        model.train()
        start, losses = time.perf_counter(), torch.zeros((), device=device)
        for images, labels in train:  # both are on the device already
            losses += train_step(model, optimizer, images, labels)
        mean_loss = (losses / len(train)).item()
        rate = ranks * len(train) * args.batch_size / (time.perf_counter() - start)

        model.eval()
        right = torch.zeros((), device=device)
        with torch.no_grad():
            for images, labels in val:
                right += (network(images).argmax(1) == labels).sum()
        if ranks > 1:
            distributed.all_reduce(right)
        if rank == 0:
            accuracy = right.item() / len(val_set)
            print(f'epoch {epoch + 1}: loss {mean_loss:.3f}, top-1 {accuracy:.1%}, {rate:.0f} im/s')

    if rank == 0:
        print(train)  # where each step has run
    if ranks > 1:
        distributed.destroy_process_group()


if __name__ == '__main__':
    main()
