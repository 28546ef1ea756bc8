"""An adapter's low-rank changes, matched to the matrices of its base.

Model files join, split and reorder a checkpoint's matrices. So the model file is run once more, on
stand-ins that have only shapes and the adapter's factors, and it does the same to those.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import torch

from continuum.backends.local.kernels.interface import Kernels, Matrix
from continuum.backends.local.kernels.quantised import Weight
from continuum.backends.local.loading.adapter import WEIGHTS, Adapted
from continuum.backends.local.loading.folder import open_safetensors
from continuum.backends.local.loading.weights import TRUNKS, Linear, Weights
from continuum.errors import InvalidRequest

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_OTHER_TOWERS = re.compile(r"(^|\.)(visual|vision_tower|audio_tower|multi_modal_projector)\.")


@dataclass(frozen=True)
class LowRank:
    """scale * up @ down. Like a weight, it has a shape and its rows can be picked."""

    module: str
    up: torch.Tensor
    down: torch.Tensor
    scale: float

    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.up), self.down.shape[1]

    def __len__(self) -> int:
        return len(self.up)

    def __getitem__(self, rows: Any) -> LowRank:
        return replace(self, up=self.up[rows])


class Delta(NamedTuple):
    outputs: slice
    up: Matrix
    down: Matrix
    scale: float


Deltas = dict[int, list[Delta]]
"""By the `id` of the base's matrix."""


def _scale(settings: dict[str, Any], module: str, rank: int) -> float:
    patterns = (settings.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.match(rf"(.*\.)?({pattern})$", module))
    alpha = float(next(own, settings.get("lora_alpha", 8)))
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def read_factors(source: Adapted, reads_images: bool) -> dict[str, LowRank]:
    """By the name of the weight that each changes."""
    pairs: dict[str, dict[str, torch.Tensor]] = {}
    with open_safetensors(source.path / WEIGHTS) as file:
        for name in file.keys():  # noqa: SIM118
            if _OTHER_TOWERS.search(name) and not reads_images:
                continue
            if not (match := _FACTOR.fullmatch(name)):
                raise InvalidRequest(
                    f"{source.path} has {name!r:.200}, which is no low-rank change of a linear "
                    "layer; merge the adapter into its base"
                )
            pairs.setdefault(match[1], {})[match[2]] = file.get_tensor(name)
    if not pairs:
        raise InvalidRequest(f"{source.path / WEIGHTS} changes no layer of the language model")
    factors = {}
    for module, pair in pairs.items():
        up, down = (pair.get(which, torch.empty(0)) for which in "BA")
        if not (up.ndim == down.ndim == 2 and up.shape[1] == len(down) > 0):
            raise InvalidRequest(f"{source.path} lacks a lora_A and lora_B that fit for {module}")
        try:
            scale = _scale(source.settings, module, len(down))
        except (AttributeError, TypeError, ValueError, re.error) as error:
            raise InvalidRequest(
                f"{source.path} has a bad lora_alpha or alpha_pattern: {error}"
            ) from error
        own = module.removeprefix(next(trunk for trunk in TRUNKS if module.startswith(trunk)))
        factors[f"{own}.weight"] = LowRank(module, up, down, scale)
    return factors


class StandIns(Weights):
    """Gives a model file the base's own matrices, in the order in which it made them."""

    def __init__(
        self,
        source: Adapted,
        kernels: Kernels,
        made: list[Matrix],
        factors: dict[str, LowRank],
        deltas: Deltas,
    ) -> None:
        super().__init__(source.base, kernels)
        self._adapter, self._made, self._factors = source.path, iter(made), factors
        self._deltas, self._unused = deltas, {each.module for each in factors.values()}

    def stored(self, name: str, index: int | None = None) -> Weight:
        if name in self._factors and index is None:
            return cast(Weight, self._factors[name])
        return super().stored(name, index)

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        if name in self._factors:
            raise self._misfit(self._factors[name].module)
        return super().tensor(name, *shape)

    def matrix(self, module: str, outputs: int, inputs: int) -> Weight:
        name = f"{module}.weight"
        if name in self._factors and self._factors[name].shape != (outputs, inputs):
            raise InvalidRequest(
                f"{self._adapter} changes {module} as if it had the shape "
                f"{self._factors[name].shape}, not {(outputs, inputs)}; "
                "it was made for another base"
            )
        if name in self._factors or name in self._derived:
            return self.weight(name, outputs, inputs)
        return torch.empty(outputs, inputs, device="meta")

    def fuse(self, parts: list[Weight], biases: list[torch.Tensor]) -> Linear:
        matrix, end = next(self._made), 0
        for part in cast(list[Weight | LowRank], parts):
            outputs = slice(end, end := end + len(part))
            if isinstance(part, LowRank):
                factors = map(self.kernels.matrix, (part.up, part.down))
                self._deltas.setdefault(id(matrix), []).append(Delta(outputs, *factors, part.scale))  # type: ignore[call-arg]
                self._unused.discard(part.module)
        return Linear(matrix, self.constant(torch.cat(biases)) if biases else None)

    def check_all_used(self) -> None:
        if self._unused:
            raise self._misfit(min(self._unused))

    def _misfit(self, module: str) -> InvalidRequest:
        return InvalidRequest(
            f"{self._adapter} changes {module!r:.200}, which is no linear layer of its own in this "
            "base; check the base, or merge the adapter into it"
        )
