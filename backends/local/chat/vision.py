"""From a data URL to the rows that stand for an image, by `transformers`' processor and tower."""

from __future__ import annotations

import base64
import io
from collections import OrderedDict
from functools import cached_property
from typing import Any

import numpy as np
import PIL
import PIL.Image
import PIL.ImageOps
import torch
import transformers
from numpy.typing import NDArray

from continuum.backends.local.chat.images import Image
from continuum.backends.local.loading.source import ModelSource
from continuum.backends.local.loading.weights import Tensors
from continuum.backends.local.state_kind import transformers_numerics
from continuum.concurrency import ForkSafe
from continuum.context.media import MAX_IMAGE_BYTES
from continuum.errors import InvalidRequest, describe
from continuum.keys import digest
from continuum.sizes import format_size

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS = 50_000_000
_REMEMBERED_SIZES = 1024


class Vision:
    """The tower's weights are read when the first image has to be encoded."""

    def __init__(self, source: ModelSource, config: Any) -> None:
        self._source, self._config = source, config
        self.token_id: int = config.image_token_id
        self._grids: OrderedDict[bytes, tuple[int, int]] = OrderedDict()
        self._guard, self._loading = ForkSafe(), ForkSafe(lock_rank=-1)
        self._tower: Any = None

    def marker(self, tokenizer: Any) -> str | None:
        """The text that stands for an image; None if the tokenizer cannot spell it."""
        ids = (self._config.vision_start_token_id, self.token_id, self._config.vision_end_token_id)
        spelled = [tokenizer.id_to_token(each) for each in ids]
        return "".join(spelled) if all(spelled) else None

    def measure(self, url: str, where: str) -> Image:
        """An image is decoded when it is first seen, so that a broken one fails its caller."""
        try:
            content = _content(url)
            key = digest(content, _numerics())
            if (grid := self._grids.get(key)) is None:
                grid = self._grid(*_decoded(content).size)
        except InvalidRequest as error:
            raise InvalidRequest(f"the image in {where} {error}") from error.__cause__
        with self._guard.lock:
            self._grids[key] = self._grids.pop(key, grid)
            if len(self._grids) > _REMEMBERED_SIZES:
                self._grids.popitem(last=False)
        return Image(content, key, *grid)

    def encode(self, image: Image) -> NDArray[np.float32]:
        """Always one image by itself, so that its bits do not depend on any other."""
        inputs = self._processor(images=[_decoded(image.content)], return_tensors="pt")
        # A copy of torch's own: how a product rounds may depend on its operands' alignment.
        pixels = inputs["pixel_values"].clone()
        with torch.inference_mode():
            rows = self._load_tower()(pixels, grid_thw=inputs["image_grid_thw"]).pooler_output
        assert len(rows) == image.num_tokens
        return np.asarray(rows.numpy(), np.float32)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        processor = self._processor
        side, size = processor.patch_size * processor.merge_size, processor.size
        try:
            resized = smart_resize(height, width, side, size["shortest_edge"], size["longest_edge"])
        except ValueError as error:
            raise InvalidRequest(f"is {width} by {height} pixels: {error}") from None
        return resized[0] // side, resized[1] // side

    @cached_property
    def _processor(self) -> Any:
        folder, tower = self._source.path, self._config.vision_config
        processor = transformers.Qwen2VLImageProcessorPil.from_dict(self._source.image_settings())
        cuts = (processor.patch_size, processor.temporal_patch_size, processor.merge_size)
        expected = (tower.patch_size, tower.temporal_patch_size, tower.spatial_merge_size)
        if cuts != expected or not processor.do_resize:
            raise InvalidRequest(
                f"cannot be read: the processor in {folder} does not fit its tower"
            )
        return processor

    def _load_tower(self) -> Any:
        with self._loading.lock:
            if self._tower is None:
                self._tower = _read_tower(self._source, self._config.vision_config)
            return self._tower


def _read_tower(source: ModelSource, config: Any) -> Any:
    tensors = Tensors(source)
    prefix = "model.visual." if "model.visual.pos_embed.weight" in tensors else "visual."
    with torch.device("meta"):
        outline = transformers.AutoModel.from_config(config)
    weights = {
        name: tensors.tensor(prefix + name, *weight.shape).to(torch.float32, copy=True)
        for name, weight in outline.state_dict().items()
    }
    source.check_unchanged()
    return outline.from_pretrained(None, config=config, state_dict=weights, dtype=torch.float32)


def _numerics() -> str:
    """What decides the bits of an image's features, and so keys the state from there on."""
    cpu = f"{torch.backends.cpu.get_cpu_capability()} x{torch.get_num_threads()}"
    return f"{transformers_numerics()} pillow {PIL.__version__} {cpu}"


def _content(url: str) -> bytes:
    head, comma, data = url.partition(",")
    if not (comma and head.startswith("data:") and head.endswith(";base64")):
        raise InvalidRequest(
            "must be bytes, a pathlib.Path or a base64 data URL: a local model fetches nothing, "
            f"and reads no file that is named as text (got {url[:60]!r})"
        )
    if len(data) > 4 * (MAX_IMAGE_BYTES // 3 + 1):
        raise InvalidRequest(f"is over the limit of {format_size(MAX_IMAGE_BYTES)}")
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except ValueError as error:
        raise InvalidRequest(f"is not valid base64: {error}") from None


def _decoded(content: bytes) -> PIL.Image.Image:
    """Upright and in RGB, with white behind what is transparent; of an animation, its start."""
    too_large = f"is over the limit of {MAX_PIXELS:,} pixels"
    try:
        with PIL.Image.open(io.BytesIO(content), formats=FORMATS) as opened:
            if opened.width * opened.height > MAX_PIXELS:  # known from the header alone
                raise InvalidRequest(f"{too_large}, at {opened.width} by {opened.height}")
            image = PIL.ImageOps.exif_transpose(opened)
            if image.mode.startswith("I;16"):  # converting would clip it, not scale it
                image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                white = PIL.Image.new("RGBA", image.size, "white")
                image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
            return image.convert("RGB")
    except InvalidRequest:
        raise
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise InvalidRequest(too_large) from None
    except PIL.UnidentifiedImageError:
        raise InvalidRequest(f"is not one of {', '.join(FORMATS)}") from None
    except Exception as error:  # a decoder may raise anything
        raise InvalidRequest(f"is broken: {describe(error)}") from error
