"""The images in a chat. They come as objects or as data URLs, and are never fetched from anywhere."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

from raypar.llm.errors import BadRequest
from raypar.rows.columns import is_a
from raypar.util.extras import require_extra

MOST_IMAGES = 16
MOST_PIXELS = 50_000_000  # Of all the data URLs of one chat. A small file can unpack to gigabytes.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def in_parts(messages: Sequence[Mapping[str, Any]]) -> tuple[list[dict[str, Any]], bool]:
    """Return messages whose contents are lists of texts and PIL's images, and whether there is any image."""
    found = [{**message, "content": _parts_of(message.get("content"))} for message in messages]
    images = [part for message in found for part in message["content"] if part["type"] == "image"]
    if len(images) > MOST_IMAGES:
        raise BadRequest(f"This chat has {len(images):,} images, and the limit is {MOST_IMAGES}.", "messages")
    room = MOST_PIXELS
    for number, part in enumerate(images):
        if not is_a(part["image"], "PIL.Image", "Image"):
            part["image"] = _decoded(part["image"], number, room)
            room -= part["image"].width * part["image"].height
    return found, bool(images)


def as_texts(messages: Sequence[Mapping[str, Any]], model: str) -> list[Mapping[str, Any]]:
    """Return messages whose contents are plain texts, for a model that takes nothing else."""
    found = []
    for message in messages:
        if isinstance(message.get("content"), list | tuple):
            if any(part["type"] == "image" for part in (_parts_of(message["content"]))):
                raise BadRequest(f"{model} takes no images.", "messages")
            message = {**message, "content": "".join(part["text"] for part in message["content"])}
        found.append(message)
    return found


def _parts_of(content: Any) -> list[dict[str, Any]]:
    parts = []
    for part in content if isinstance(content, list | tuple) else [{"type": "text", "text": content or ""}]:
        match part:
            case {"type": "text", "text": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"type": "image", "image": image} | {"type": "image", "url": image} | {"image_url": {"url": image}}:
                parts.append({"type": "image", "image": image})
            case _:
                told = 'A part of a message is {"type": "text", "text": ...} or {"type": "image", "image": ...}'
                raise BadRequest(f"{told}, not {part!r:.100}.", "messages")
    return parts


def _decoded(url: Any, number: int, room: int) -> Any:
    require_extra("images")
    from PIL import Image

    header, _, data = url.partition(",") if isinstance(url, str) else ("", "", "")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise BadRequest(
            f"Image {number} is neither a data URL, data:image/png;base64,..., nor PIL's image. No file or address is "
            "fetched.",
            "messages",
        )
    try:
        image = Image.open(io.BytesIO(base64.b64decode(data)), formats=FORMATS)
        if image.width * image.height > room:
            raise Image.DecompressionBombError
        image.load()
    except Image.DecompressionBombError:
        raise BadRequest(
            f"This chat's images have more than {MOST_PIXELS:,} pixels. Send smaller ones.", "messages"
        ) from None
    except (OSError, ValueError, SyntaxError):
        raise BadRequest(f"Image {number} is damaged, or is none of {', '.join(FORMATS)}.", "messages") from None
    # Converting 16 bits to RGB would clip all but the darkest values.
    return image.point(lambda value: value / 257).convert("L") if image.mode.startswith("I;16") else image
