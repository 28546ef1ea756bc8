"""How finely a model's weights, keys and values are held."""

from __future__ import annotations

from dataclasses import dataclass

from continuum.errors import InvalidRequest

_CHOICES = {"quantize": ("q8_0", "q4_0"), "kv": ("f32", "f16", "q8_0")}


@dataclass(frozen=True, slots=True)
class Precision:
    """None leaves it to the checkpoint."""

    quantize: str | None = None
    kv: str | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (given := getattr(self, name)) is None:
                continue
            if not isinstance(given, str) or given.lower() not in choices:
                listed = ", ".join(map(repr, choices))
                raise InvalidRequest(f"{name} must be {listed} or None, not {given!r:.80}")
            object.__setattr__(self, name, given.lower())

    def default_kv(self, is_quantised: bool) -> str:
        return "f16" if is_quantised or self.quantize else "f32"

    def changes(self, is_quantised: bool) -> Precision:
        """Without what would be so anyway, so that one arithmetic has one identity."""
        kv = None if self.kv == self.default_kv(is_quantised) else self.kv
        return Precision(None if is_quantised else self.quantize, kv)
