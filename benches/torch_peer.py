"""Time PyTorch on the two networks of the Cosmo-SPINN paper.

    python torch_peer.py super-resolution --grid 16 --channels 64 --batch 1 [--bf16] [--compile] [--infer]

--grid is the input's side. Prints one JSON line with the best seconds per Adam step on the data
loss, or per answer with --infer, taking the faster of PyTorch's two memory layouts.
"""

from __future__ import annotations

import argparse
import json
import math
import time

import torch
from torch import Tensor, nn
from torch.nn import functional as F

CONDITION = 64


def leaky(x: Tensor) -> Tensor:
    return F.leaky_relu(x, 0.2)


def conv(source: int, target: int, stride: int = 1) -> nn.Module:
    return nn.Conv3d(source, target, 3, stride, padding=1)


def double(source: int, target: int) -> nn.Module:
    return nn.ConvTranspose3d(source, target, 4, stride=2, padding=1)


class Block(nn.Module):
    def __init__(self, source: int, target: int) -> None:
        super().__init__()
        self.first, self.second = conv(source, target), conv(target, target)
        self.skip = nn.Identity() if source == target else nn.Conv3d(source, target, 1)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(leaky(self.first(x))) + self.skip(x))


class Stem(nn.Module):
    """Joins the embedded scale factor to the fields and applies the first convolution."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden, self.out = nn.Linear(16, 128), nn.Linear(128, CONDITION)
        self.conv = conv(3 + CONDITION, width)

    def forward(self, fields: Tensor, s: Tensor) -> Tensor:
        angle = s[:, None] * math.pi * 2.0 ** torch.arange(8, device=s.device)
        code = leaky(self.out(leaky(self.hidden(torch.cat([angle.sin(), angle.cos()], 1)))))
        return self.conv(torch.cat([fields, code[..., None, None, None].expand(-1, -1, *fields.shape[2:])], 1))


class SuperResolution(nn.Module):
    def __init__(self, c: int) -> None:
        super().__init__()
        first, second, third = ([Block(c, c), Block(c, c)] for _ in range(3))
        self.stem = Stem(c)
        self.body = nn.Sequential(*first, double(c, c), *second, double(c, c), *third, nn.Conv3d(c, 3, 1))

    def forward(self, fields: Tensor, s: Tensor) -> Tensor:
        return F.interpolate(fields, scale_factor=4, mode="trilinear") + self.body(self.stem(fields, s))


class Evolution(nn.Module):
    def __init__(self, c: int) -> None:
        super().__init__()
        self.stem, self.fine = Stem(c), Block(c, c)
        self.middle = nn.Sequential(conv(c, 2 * c, 2), Block(2 * c, 2 * c))
        self.coarse = nn.Sequential(
            conv(2 * c, 4 * c, 2), *(Block(4 * c, 4 * c) for _ in range(3)), double(4 * c, 2 * c)
        )
        self.rise = nn.Sequential(Block(4 * c, 2 * c), double(2 * c, c))
        self.head = nn.Sequential(Block(2 * c, c), Block(c, c), nn.Conv3d(c, 3, 1))

    def forward(self, fields: Tensor, s: Tensor) -> Tensor:
        fine = self.fine(leaky(self.stem(fields, s)))
        middle = self.middle(fine)
        risen = self.rise(torch.cat([self.coarse(middle), middle], 1))
        return fields + 0.1 * self.head(torch.cat([risen, fine], 1))


def seconds_per_step(args: argparse.Namespace, layout: torch.memory_format) -> float:
    network, factor = (SuperResolution, 4) if args.task == "super-resolution" else (Evolution, 1)
    model = network(args.channels).to(args.device).to(memory_format=layout)
    forward = torch.compile(model) if args.compile else model
    optimiser = torch.optim.Adam(model.parameters(), 1e-4)
    shapes = [(args.batch, 3, n, n, n) for n in (args.grid, args.grid * factor)]
    source, target = (torch.randn(shape, device=args.device).to(memory_format=layout) for shape in shapes)
    s = torch.rand(args.batch, device=args.device)
    times = []
    for _ in range(1 + args.steps):
        began = time.perf_counter()
        with torch.autocast(args.device, torch.bfloat16, enabled=args.bf16), torch.set_grad_enabled(not args.infer):
            loss = F.mse_loss(forward(source, s), target)
        if not args.infer:
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        loss.item()
        times.append(time.perf_counter() - began)
    return min(times[1:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["super-resolution", "evolution"])
    for name, default in [("grid", 16), ("channels", 64), ("batch", 1), ("steps", 3)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", default="cpu")
    for flag in ["--bf16", "--compile", "--infer"]:
        parser.add_argument(flag, action="store_true")
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    best = min(seconds_per_step(args, layout) for layout in (torch.contiguous_format, torch.channels_last_3d))
    print(json.dumps({"seconds_per_step": best}))
