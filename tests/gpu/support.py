"""Stands in for a GPU, as far as Triton's interpreter can be made to."""

import os
from dataclasses import replace

import numpy as np
import torch
import transformers
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import interpreter

from continuum.backends.local.kernels.gpu import Gpu, Graph
from tests.local.test_accuracy import as_array

HAS_GPU = bool(os.environ["CUDA_VISIBLE_DEVICES"])
aten = torch.ops.aten


def assert_as_close_as_bf16_allows(model, prompt, reply):
    """Against `transformers` in fp32, at most twice as far off as its own bf16 is on average."""
    ids, load = torch.tensor([prompt + reply.tokens[:-1]]), transformers.AutoModelForCausalLM
    with torch.no_grad():
        exact, rounded = (
            load.from_pretrained(model[3:], dtype=dtype)(ids).logits[0].float().log_softmax(-1)
            for dtype in (torch.float32, torch.bfloat16)
        )
    ours = as_array(reply) - exact[len(prompt) - 1 :].numpy()
    assert 0 < np.abs(ours).mean() < 2 * (rounded - exact).abs().mean()


def hasten_interpreter(monkeypatch):
    """Leaves out work with no effect: overflow checks that only debugging reads, and patching the
    language anew at each call within a launch."""
    builder, function = interpreter.interpreter_builder, interpreter.InterpretedFunction
    patched, call, run = set(), function.__call__, function.run

    def call_patched(self, *arguments, **options):
        if self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **options)
        patched.add(self.fn.__module__)
        return call(self, *arguments, **options)

    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(function, "__call__", call_patched)
    monkeypatch.setattr(function, "run", lambda *a, **k: patched.clear() or run(*a, **k))


def _widened(handle):
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data


def imitate_tensor_cores(monkeypatch):
    """Gives the interpreter bf16, and products that add 16 inputs a step, whatever their tile."""
    builder, cast = interpreter.InterpreterBuilder, interpreter.InterpreterBuilder.cast_impl

    def rounding_cast(self, source, to):
        if (source.dtype.scalar, to.scalar) == (tl.float32, tl.bfloat16):
            data = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
        elif (source.dtype.scalar, to.scalar) == (tl.bfloat16, tl.float32):
            data = _widened(source)
        else:
            return cast(self, source, to)
        return interpreter.TensorHandle(data, to.scalar)

    def dot(self, left, right, start, *precision):
        left, right, total = _widened(left).astype(float), _widened(right).astype(float), start.data
        for at in range(0, len(right), 16):
            total = (total + left[:, at : at + 16] @ right[at : at + 16]).astype(np.float32)
        return interpreter.TensorHandle(total, tl.float32)

    monkeypatch.setattr(builder, "cast_impl", rounding_cast)
    monkeypatch.setattr(builder, "create_dot", dot)


class _Recording(TorchDispatchMode):
    """As in a CUDA graph, work is noted with its addresses, and the host cannot take part."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation is aten.index.Tensor:
            array, [index] = arguments
            out = array.new_empty((len(index), array.shape[1]))
            self.steps.append(lambda: out.copy_(array[index]))
            return out
        is_cast = operation is aten._to_copy.default and options.keys() == {"dtype"}
        if is_cast or operation in (aten.add.Tensor, aten.mul.Tensor):
            out = torch.empty_like(operation(*arguments, **(options or {})))
            self.steps.append(lambda: out.copy_(operation(*arguments, **(options or {}))))
            return out
        is_free = operation.is_view or operation in (
            aten.empty.memory_format,
            aten.new_empty.default,
        )
        if not is_free or operation is aten.lift_fresh.default:
            raise RuntimeError(f"{operation} is not permitted in a capture")
        return operation(*arguments, **(options or {}))


class ImitatedGpu(Gpu):
    """bf16, and graphs whose replay runs no Python of the model's."""

    def __init__(self):
        super().__init__("cpu", torch.bfloat16)
        self.processors = 2

    def capture(self, work, beside):
        run, recording = interpreter.InterpretedFunction.run, _Recording()

        def note(*arguments, **options):
            recording.steps.append(lambda: run(*arguments, **options))

        interpreter.InterpretedFunction.run = note
        try:
            with recording:
                result = work()
        finally:
            interpreter.InterpretedFunction.run = run

        def replay():
            for step in recording.steps:
                step()
            return result

        return Graph(replay)
