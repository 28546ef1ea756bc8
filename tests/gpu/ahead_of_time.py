"""Compiles every kernel for a GPU that is not there: python -m tests.gpu.ahead_of_time 90

The kernels are launched by their own code, at real models' shapes, on tensors with no memory. So
what is compiled is what a GPU would run. It prints a JSON line for each binary.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from continuum.backends.local.kernels.gpu import Gpu
from continuum.backends.local.kernels.interface import AttentionShape, ClampedSilu, GdnShape
from continuum.backends.local.kernels.triton import TritonKernels
from continuum.backends.local.kernels.triton.matmul import TILES
from continuum.backends.local.kernels.triton.tables import Layout, Recurrences

GPU = Gpu("meta", torch.bfloat16)
QWEN3, QWEN3_5 = AttentionShape(32, 8, 128), AttentionShape(8, 2, 256)
GPT_OSS, GEMMA4 = AttentionShape(64, 8, 64, window=128), AttentionShape(8, 1, 512, scale=1)


def new(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def ints(*shape):
    return new(*shape, dtype=torch.int32)


def launch_all():
    kernels, x = TritonKernels(GPU), new(64, 4096)
    weight, normed = new(4096, 4096, dtype=GPU.dtype), kernels.rms_norm(x, new(4096), 1e-6)
    for tile in TILES:
        TritonKernels(GPU, [tile]).linear(normed, weight, None, x)
    kernels.linear(normed[:1, :100], new(261, 100, dtype=GPU.dtype), new(261))
    kernels.embed(weight, ints(64))
    for activation in ("silu", "gelu_tanh", ClampedSilu(1.702, 7)):
        kernels.gate(x, x, activation)
    kernels.soft_cap(x, 30)
    kernels.copy_blocks(ints(8, 4096), ints(8, 4096), ints(2, 2))
    cases = [(QWEN3, 64, (1, 16)), (QWEN3_5, 32, (1,)), (GPT_OSS, 32, (16,)), (GEMMA4, 256, (1,))]
    for shape, frequencies, all_windows in cases:
        q, k = (new(64, heads * shape.head_size, dtype=GPU.dtype) for heads in shape[:2])
        cache, angles = new(9, kernels.page_elements(shape), dtype=GPU.dtype), new(64, frequencies)
        for windows in all_windows:
            layout = Layout(ints(64, 2), ints(4, 4), ints(9), angles, angles, windows)
            kv = (None, None) if shape is GEMMA4 else (k, k.float())
            kernels.attention(q, *kv, cache, layout, shape, new(64) if shape is GPT_OSS else None)
    shape, all_four = GdnShape(16, 16, 128, 128, 4), new(64, 8224)
    inputs = all_four[:, : shape.channels], all_four[:, -32:-16], all_four[:, -16:]
    constants = new(4, shape.channels), new(16), new(16)
    runs = Recurrences(ints(1, 3), ints(64))
    kernels.recur(runs, *inputs, *constants, new(2, shape.state_floats), shape)


def describe(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    ptx = binary.asm["ptx"]
    return {
        "kernel": binary.name,
        "target": re.search(r"\.target (\w+)", ptx)[1],
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": binary.metadata.shared,
        "tensor_cores": sorted(set(re.findall(r"(?:wgmma\.mma_async|mma)\.sync\S+", ptx))),
        "prefetches": "cp.async" in ptx,
    }


def main(capability):
    target, binaries, run = GPUTarget("cuda", capability, 32), {}, JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )

    def compile_only(kernel, *arguments, warmup, **options):
        binary = run(kernel, *arguments, warmup=True, **options)
        binaries[binary.hash] = binary

    JITFunction.run = compile_only
    launch_all()
    for binary in binaries.values():
        print(json.dumps(describe(binary)))


if __name__ == "__main__":
    main(int(sys.argv[1]))
