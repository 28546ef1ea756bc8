"""Each kernel at the models' shapes: its error, and its time beside torch's and the limit."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor
from torch.nn import functional
from triton.runtime.errors import OutOfResources

from benchmarks.gpu.clock import Clock
from benchmarks.gpu.report import Report
from benchmarks.gpu.scale import Scale
from continuum.backends.local.kernels.interface import STRIP, AttentionShape, GdnShape, Positions
from continuum.backends.local.kernels.triton import TritonKernels
from continuum.backends.local.kernels.triton.check import ROUNDED, relative_error
from continuum.backends.local.kernels.triton.matmul import TILES, Tile, choose_tile
from continuum.backends.local.kernels.triton.tables import NOWHERE, Recurrences
from continuum.backends.local.runners.gpu.pool import DevicePool
from continuum.backends.local.runners.gpu.startup import load_kernels
from continuum.context.spec import PAGE_TOKENS, StateSpec, pages_for

HEADING = "(microseconds; times torch's speed; share of the GPU's limit; relative error)"
LONG_SUM = 1e-3
"""The relative error allowed in fp32 over thousands of terms. Tensor cores round towards zero."""
OTHER_TILES = (
    *(Tile(256, 128, 64, 8, 3), Tile(128, 256, 64, 8, 4), Tile(128, 128, 64, 4, 3)),
    *(Tile(64, 128, 64, 4, 4), Tile(32, 32, 256, 4, 4), Tile(16, 128, 128, 4, 4)),
    *(Tile(16, 64, 256, 4, 4), Tile(16, 32, 512, 4, 4), Tile(16, 32, 128, 2, 6)),
    *(Tile(16, 16, 512, 4, 4), Tile(16, 16, 128, 2, 8)),
)


class KernelBench:
    def __init__(self, clock: Clock, scale: Scale, report: Report) -> None:
        self._clock, self._scale, self._report, self._gpu = clock, scale, report, clock.gpu
        self._kernels = TritonKernels(clock.gpu)  # timed even if the self-check fails

    def run(self, sweeps_tiles: bool) -> None:
        steps = {"Self-check": self._check_self}
        if sweeps_tiles:
            steps["Tiles (microseconds; * is the one in use)"] = self._sweep_tiles
        else:
            steps |= {
                f"Products {HEADING}": self._products,
                "Norms and gates": self._pointwise,
                "Attention; torch's has no pages, RoPE or writing": self._attention,
                "Convolution and GDN, beside the torch code of transformers": self._recurrence,
                "Pages to and from the host": self._transfers,
            }
        with self._gpu.working():
            for title, step in steps.items():
                self._report.step(title, step)

    def _check_self(self) -> None:
        clock, is_real = self._clock, self._scale.is_real
        name = torch.cuda.get_device_name(self._gpu.device) if is_real else "no GPU"
        limits = f"{clock.bytes_per_second / 1e9:.0f} GB/s, {clock.flops / 1e12:.0f} TFLOP/s"
        versions = f"torch {torch.__version__}, triton {triton.__version__}"
        self._report.add("gpu", name, f"measured {limits}; {versions}")
        began, kernels = time.perf_counter(), load_kernels("triton", self._gpu.device.index)
        assert isinstance(kernels, TritonKernels)
        self._kernels, dropped = kernels, [tuple(t) for t in TILES if t not in kernels.tiles]
        self._report.check("self-check", True, f"{time.perf_counter() - began:.0f} s")
        given_up = f"tiles {dropped}, split attention: {not kernels.splits_attention}"
        self._report.add("gpu", "given up to stay exact", given_up)

    def _row(
        self, name: str, ours: float, theirs: float, floor: float, error: float, limit: float
    ) -> None:
        text = f"{ours * 1e6:9.1f} {theirs / ours:6.2f}x {floor / ours:5.0%} {error:8.0e}"
        figures = {"seconds": ours, "torch_seconds": theirs, "floor_seconds": floor}
        self._report.add("check", name, text, passed=error <= limit, **figures)

    def _matrices(self) -> Iterator[tuple[str, int, int]]:
        """Name, inputs, outputs."""
        for name, config in (("dense", self._scale.dense), ("hybrid", self._scale.hybrid)):
            hidden, mlp, shape = config["hidden_size"], config["intermediate_size"], _heads(config)
            yield f"{name} qkv", hidden, (shape.heads + 2 * shape.kv_heads) * shape.head_size
            yield f"{name} out", shape.heads * shape.head_size, hidden
            yield f"{name} gate and up", hidden, 2 * mlp
            yield f"{name} down", mlp, hidden
            yield f"{name} head", hidden, config["vocab_size"]

    def _products(self) -> None:
        clock, linear, same = self._clock, self._kernels.linear, []
        for name, inputs, outputs in self._matrices():
            weights, x = (
                clock.copies(clock.random(outputs, inputs)),
                clock.random(self._scale.long, inputs),
            )
            alone = linear(x[:1], weights[0])
            for rows in (1, self._scale.short, self._scale.long)[: 2 if "head" in name else 3]:
                out = linear(x[:rows], weights[0])
                same.append(torch.equal(out[:1], alone))
                self._row(
                    f"{name}, {rows} x {inputs} x {outputs}",
                    clock.replayed([partial(linear, x[:rows], each) for each in weights]),
                    clock.replayed([partial(functional.linear, x[:rows], w) for w in weights]),
                    clock.floor_seconds(weights[0].nbytes, 2 * rows * inputs * outputs),
                    relative_error(out, x[:rows].float() @ weights[0].float().T),
                    LONG_SUM,
                )
        self._report.check("a row's bits do not depend on its batch", all(same))

    def _sweep_tiles(self) -> None:
        clock, scale = self._clock, self._scale
        for name, inputs, outputs in self._matrices():
            weights = clock.copies(clock.random(outputs, inputs))
            for rows in (1, scale.short, 8 * scale.short, scale.long)[: 2 if "head" in name else 4]:
                x, times = clock.random(rows, inputs), {}
                chosen = choose_tile(self._kernels.tiles, rows, outputs, self._gpu.processors)
                expected = self._kernels.linear(x, weights[0])
                near = [t for t in (*TILES, *OTHER_TILES) if 0.5 <= t.rows / chosen.rows <= 2]
                for tile in near:
                    linear = TritonKernels(self._gpu, [tile]).linear
                    try:
                        note = "" if torch.equal(linear(x, weights[0]), expected) else " other bits"
                    except OutOfResources:
                        continue
                    label = f"{'*' * (tile == chosen)}{'/'.join(map(str, tile))}{note}"
                    times[label] = 1e6 * clock.replayed([partial(linear, x, w) for w in weights])
                ranked = sorted(times, key=times.__getitem__)
                shown = (f"{t} {times[t]:.1f}" for t in ranked if t in ranked[:3] or "*" in t)
                self._report.add("tiles", f"{name}, {rows} rows", "; ".join(shown), times=times)

    def _pointwise(self) -> None:
        clock, kernels, config = self._clock, self._kernels, self._scale.dense
        size = config["hidden_size"]
        weight = clock.random(size, dtype=torch.float32)
        cases = {
            "norm": (
                size,
                lambda x: kernels.rms_norm(x, weight, 1e-6),
                lambda x: functional.rms_norm(x, (size,), weight, 1e-6),
            ),
            "SwiGLU": (
                2 * config["intermediate_size"],
                lambda x: kernels.gate(*x.chunk(2, 1), "silu"),
                lambda x: x.chunk(2, 1)[0] * functional.silu(x.chunk(2, 1)[1]),
            ),
        }
        for name, (columns, ours, theirs) in cases.items():
            for rows in (1, self._scale.long):
                xs = clock.copies(x := clock.random(rows, columns, dtype=torch.float32))
                self._row(
                    f"{name}, {rows} x {columns}",
                    *(
                        clock.replayed([partial(run, each) for each in xs])
                        for run in (ours, theirs)
                    ),
                    clock.floor_seconds(x.nbytes + ours(x).nbytes, 0),
                    relative_error(ours(x), theirs(x)),
                    ROUNDED,
                )

    def _attention(self) -> None:
        short, long, longest = self._scale.short, self._scale.long, self._scale.longest
        for name, config in (("dense", self._scale.dense), ("hybrid", self._scale.hybrid)):
            for case in ((1, long, long), (1, 1, long), (short, 1, long), (1, 1, longest)):
                self._attend(name, _heads(config), *case)

    def _attend(self, name: str, shape: AttentionShape, count: int, new: int, length: int) -> None:
        """`count` sequences of `length` tokens, of which the last `new` are queries."""
        clock, kernels, (heads, kv_heads, size, *_) = self._clock, self._kernels, shape
        pages = pages_for(length)
        q = clock.random(count, heads, new, size)
        both = clock.random(2, count, kv_heads, pages * PAGE_TOKENS, size)
        paged = both.unflatten(3, (pages, PAGE_TOKENS)).permute(1, 3, 2, 0, 4, 5)
        order = np.random.default_rng(0).permutation(count * pages)
        cache = paged.reshape(count * pages, -1)[order]
        both = both[:, :, :, :length].contiguous()
        spans = np.array([[n * new, new, length - new, n * pages] for n in range(count)], np.int32)
        unturned = np.ones((count * new, size // 2), np.float32)
        positions = Positions(spans, np.argsort(order).astype(np.int32), unturned, 0 * unturned)
        layout = kernels.lay_out(positions, shape)
        rows = [_rows(each) for each in (q, *both[:, :, :, -new:])]

        def ours(cache: Tensor) -> Tensor:
            return kernels.attention(*rows, cache, layout, shape)

        def theirs(both: Tensor) -> Tensor:
            return functional.scaled_dot_product_attention(
                q.to(both.dtype), both[0], both[1], is_causal=new > 1, enable_gqa=True
            )

        self._row(
            f"{name}, {count} x {new} tokens at {length}",
            clock.replayed([partial(ours, each) for each in clock.copies(cache)]),
            clock.replayed([partial(theirs, each) for each in clock.copies(both)]),
            clock.floor_seconds(both.nbytes, 4 * q.numel() * (length - (new - 1) / 2)),
            relative_error(ours(cache), _rows(theirs(both.float()))),
            ROUNDED,
        )

    def _recurrence(self) -> None:
        config = self._scale.hybrid
        names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        shape = GdnShape(*(config[f"linear_{name}"] for name in names), taps=4)
        for count, new in ((1, self._scale.long), (1, 1), (self._scale.short, 1)):
            self._recur(shape, count, new)

    def _recur(self, shape: GdnShape, count: int, new: int) -> None:
        from transformers.models.qwen3_5 import modeling_qwen3_5 as peer

        clock, heads, rows = self._clock, shape.value_heads, count * new
        random = partial(clock.random, dtype=torch.float32)
        qkv, a, b = random(rows, shape.channels), random(rows, heads), random(rows, heads)
        taps, a_log, dt_bias = random(shape.taps, shape.channels), random(heads) - 4, random(heads)
        start = random(count, shape.state_floats)
        sequences = np.array([[n * new, new, n] for n in range(count)], np.int32)
        runs = Recurrences(*map(self._gpu.upload, (sequences, np.full(rows, NOWHERE, np.int32))))

        def ours(states: Tensor) -> Tensor:
            return self._kernels.recur(runs, qkv, a, b, taps, a_log, dt_bias, states, shape)

        def memory(states: Tensor) -> Tensor:
            strips = states[:, : shape.recurrent_floats].unflatten(
                1, (heads, -1, shape.key_size, STRIP)
            )
            return strips.transpose(2, 3).flatten(3)[..., : shape.value_size]

        def theirs() -> tuple[Tensor, Tensor]:
            last = start[:, shape.recurrent_floats :].unflatten(1, (shape.taps - 1, -1))
            windows = torch.cat([last, qkv.view(count, new, -1)], 1).unfold(1, shape.taps, 1)
            keys = shape.key_heads * shape.key_size
            parts = functional.silu((windows * taps.T).sum(-1)).tensor_split([keys, 2 * keys], 2)
            decay = -a_log.exp() * functional.softplus(a + dt_bias)
            rule = (
                peer.torch_chunk_gated_delta_rule
                if new > 1
                else peer.torch_recurrent_gated_delta_rule
            )
            return rule(
                *(part.unflatten(2, (heads, -1)) for part in parts),
                g=decay.view(count, new, -1),
                beta=b.sigmoid().view(count, new, -1),
                initial_state=memory(start).clone(),
                output_final_state=True,
                use_qk_l2norm_in_kernel=True,
            )

        out, (expected, final) = ours(states := start.clone()), theirs()
        errors = (
            relative_error(out, expected.reshape(rows, -1)),
            relative_error(memory(states), final),
        )
        self._row(
            f"{count} x {new} tokens",
            clock.replayed([partial(ours, each) for each in clock.copies(states)]),
            clock.launched(theirs),
            clock.floor_seconds(2 * start.nbytes + qkv.nbytes + out.nbytes, 0),
            float(np.max(errors)),
            LONG_SUM,
        )

    def _transfers(self) -> None:
        config, count = self._scale.dense, pages_for(self._scale.long)
        layer_bytes = self._kernels.page_elements(_heads(config)) * self._gpu.dtype.itemsize
        spec = StateSpec("", "", config["num_hidden_layers"], layer_bytes)
        pool, generator = (
            DevicePool(spec, count * spec.page_bytes, self._kernels),
            np.random.default_rng(0),
        )
        pages, returned = [generator.bytes(spec.page_bytes) for _ in range(count)], list[bytes]()

        def write() -> None:
            for handle, page in enumerate(pages):
                pool.write(False, handle, page)

        def read() -> None:
            returned.clear()
            while len(returned) < count:
                returned.extend(pool.read_ahead(False, range(len(returned), count)))

        bus = partial(self._gpu.download, pool.slab.blocks[False])
        for name, work in {"write": write, "read": read, "one pinned copy": bus}.items():
            speed = count * spec.page_bytes / self._clock.launched(work) / 1e9
            self._report.add("transfer", f"{name}, {count} pages", f"{speed:.1f} GB/s", value=speed)
        self._report.check("pages come back as they went", returned == pages)


def _heads(config: dict[str, Any]) -> AttentionShape:
    names = ("num_attention_heads", "num_key_value_heads", "head_dim")
    return AttentionShape(*(config[name] for name in names))


def _rows(heads: Tensor) -> Tensor:
    """From [sequence][head][token][column]."""
    return heads.transpose(1, 2).flatten(2).flatten(0, 1).contiguous()
