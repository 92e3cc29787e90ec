"""Find every image in a request, and refuse whatever else could hold one."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from pixelwall.serving import vocabulary
from pixelwall.serving.config import Config
from pixelwall.serving.refusals import Cause, Refusal, excerpt

_Handler = Callable[["_Walk", Any, Any, str], None]
"""A method that takes a container, a key in it, and the name of that place."""


@dataclass(frozen=True)
class Slot:
    """One image's place in a request."""

    param: str
    source: str
    """A data URI, a URL or base64, as the client sent it."""
    fill: Callable[[str, str], None]
    """Puts a media type and base64 in its place."""


def find_images(body: dict[str, Any], config: Config) -> list[Slot]:
    """The slots in order. Media `uuid`s are removed on the way."""
    walk = _Walk(config)
    walk.fields(body, "", _REQUEST_HANDLERS, vocabulary.REQUEST_FIELDS)
    return walk.slots


class _Walk:
    def __init__(self, config: Config) -> None:
        self.allowed, self.most = config.allow_field, config.max_images
        self.slots: list[Slot] = []

    def fields(self, node: dict[str, Any], at: str, handlers: dict[str, _Handler], plain: Collection) -> None:
        for key, value in list(node.items()):
            if key in plain or (value is None and key.islower()):
                continue
            place = f"{at}.{excerpt(key)}" if at else excerpt(key)
            if key in handlers:
                handlers[key](self, node, key, place)
            elif key.casefold() in handlers:  # Go's decoder, in Ollama, would take it for that field.
                raise Refusal(Cause.UNSUPPORTED, f"write this field as {key.casefold()!r}.", place)
            elif key not in self.allowed and _could_hold_pixels(key, value):
                _unscannable("field", key, place)

    def content(self, holder: Any, key: Any, at: str) -> None:
        value = holder[key]
        if isinstance(value, dict):
            self.part(value, at)
        elif isinstance(value, list):
            for index, item in enumerate(value):
                if not isinstance(item, (str, int)):  # Text and token ids.
                    self.content(value, index, f"{at}[{index}]")
        elif isinstance(value, float):
            raise Refusal(Cause.UNSUPPORTED, "expected text, token ids or content parts.", at)

    def input(self, holder: Any, key: str, at: str) -> None:
        """Multimodal embedding servers take a text that is a data URI for an image."""
        value = holder[key]
        for text in value if isinstance(value, list) else [value]:
            if isinstance(text, str) and text[:11].lower() in ("data:image/", "data:video/"):
                raise Refusal(Cause.UNSUPPORTED, "send an image as a content part, not as text.", at)
        self.content(holder, key, at)

    def part(self, node: dict[str, Any], at: str) -> None:
        """A message, item or part. vLLM goes by keys where others go by type, so images are found by key."""
        kind = node.get("type")
        if kind is not None:
            self.text(node, "type", f"{at}.type")
        if kind is None and "id" in node and "role" not in node:
            kind = "item_reference"
        # vLLM keys its cache of image features on this, so it could call up a picture that was never scanned.
        by_uuid = node.pop("uuid", None) is not None and "role" not in node
        before = len(self.slots)
        self.fields(node, at, _PART_HANDLERS, self.plain_fields(node, kind, at))
        by_file = "file_id" in self.allowed and ("file_id" in node or "source" in node)
        if len(self.slots) == before and (by_uuid or (kind in vocabulary.IMAGE_TYPES and not by_file)):
            raise Refusal(Cause.UNSUPPORTED, "send the image itself: a uuid or id cannot be scanned.", at)

    def plain_fields(self, node: dict[str, Any], kind: str | None, at: str) -> Collection[str]:
        if kind is None or kind in vocabulary.PART_TYPES:
            further = vocabulary.PART_TYPES.get(kind or "")
            return vocabulary.PART_FIELDS | further if further else vocabulary.PART_FIELDS
        if kind not in self.allowed:
            _unscannable("type", kind, at)
        # The operator vouches for this type's own fields, but any object can claim to be of it.
        watched = (_PART_HANDLERS.keys() | vocabulary.UNSCANNABLE) - {"source"}
        return {key for key in node if key.casefold() not in watched}

    def text(self, holder: Any, key: Any, at: str) -> None:
        if not isinstance(holder[key], str):
            raise Refusal(Cause.UNSUPPORTED, "expected a string.", at)

    def image_url(self, part: dict[str, Any], key: str, at: str) -> None:
        holder = part
        if isinstance(part[key], dict):
            holder, key = part[key], "url"
            holder.pop("format", None)  # LiteLLM's name for the media type, which is about to change.
            self.fields(holder, at, {}, ("url", "detail"))
        self.add(holder.get(key), at.removesuffix(".image_url"), partial(_put_data_uri, holder, key))

    def image_source(self, part: dict[str, Any], key: str, at: str) -> None:
        """Anthropic's image. vLLM reads any type but `url` as base64, so this does too."""
        source = part[key]
        if isinstance(source, str) and part.get("type") == "search_result":
            return
        if not isinstance(source, dict):
            raise Refusal(Cause.UNSUPPORTED, "expected an object.", at)
        self.fields(source, at, {}, ("type", "media_type", "data", "url"))
        if source.keys() == {"type", "file_id"} and source["file_id"]:  # Only if the operator allows it.
            return
        text = source.get("url" if source.get("type") == "url" else "data")
        self.add(text, at.removesuffix(".source"), partial(_put_source, part))

    def base64(self, holder: Any, key: Any, at: str) -> None:
        self.add(holder[key], at, partial(_put_base64, holder, key))

    def base64_list(self, holder: Any, key: str, at: str) -> None:
        for index in range(len(_as_list(holder[key], at))):
            self.base64(holder[key], index, f"{at}[{index}]")

    def legacy_images(self, holder: Any, key: str, at: str) -> None:
        for index, entry in enumerate(_as_list(holder[key], at)):
            if not isinstance(entry, dict):
                raise Refusal(Cause.UNSUPPORTED, "expected an object.", f"{at}[{index}]")
            self.fields(entry, f"{at}[{index}]", {"data": _Walk.base64}, ())

    def template_options(self, holder: Any, key: str, at: str) -> None:
        if not isinstance(holder[key], dict):
            raise Refusal(Cause.UNSUPPORTED, "expected an object.", at)
        for name in holder[key]:
            if name not in vocabulary.TEMPLATE_OPTIONS and name not in self.allowed:
                _unscannable("field", name, f"{at}.{excerpt(name)}")

    def tools(self, holder: Any, key: str, at: str) -> None:
        for index, tool in enumerate(_as_list(holder[key], at)):
            kind = str(tool.get("type")) if isinstance(tool, dict) else ""
            finds_images = kind.startswith("web_search") and "image" in str(tool.get("search_content_types"))
            if (finds_images or kind.startswith(vocabulary.HOSTED_TOOLS)) and kind not in self.allowed:
                _unscannable("tool", kind, f"{at}[{index}]")

    def add(self, source: object, at: str, fill: Callable[[str, str], None]) -> None:
        if not isinstance(source, str):
            raise Refusal(
                Cause.UNSUPPORTED, "send the image itself, as a data URI, URL or base64 string.", at
            )
        if len(self.slots) == self.most:
            raise Refusal(Cause.TOO_LARGE, f"the request has over {self.most} images (--max-images).", at)
        self.slots.append(Slot(at, source, fill))


_SHARED_HANDLERS: dict[str, _Handler] = {
    "content": _Walk.content,
    "images": _Walk.base64_list,
    "multimodal_data": _Walk.base64_list,
    "tools": _Walk.tools,
}
_REQUEST_HANDLERS: dict[str, _Handler] = {
    **_SHARED_HANDLERS,
    **dict.fromkeys(("messages", "system", "instructions", "prediction", "prompt"), _Walk.content),
    **dict.fromkeys(("documents", "query", "text_1", "text_2"), _Walk.content),
    "input": _Walk.input,
    "image_data": _Walk.legacy_images,
    "chat_template_kwargs": _Walk.template_options,
}
_PART_HANDLERS: dict[str, _Handler] = {
    **_SHARED_HANDLERS,
    **dict.fromkeys(("output", "summary"), _Walk.content),
    **dict.fromkeys(("type", "text", "prompt_string"), _Walk.text),
    "image_url": _Walk.image_url,
    "source": _Walk.image_source,
    "result": _Walk.base64,
}


def _could_hold_pixels(key: str, value: object) -> bool:
    if isinstance(value, (int, float)):
        return key.casefold() in vocabulary.UNSCANNABLE
    return bool(value)


def _as_list(value: object, at: str) -> list[Any]:
    if not isinstance(value, list):
        raise Refusal(Cause.UNSUPPORTED, "expected a list.", at)
    return value


def _unscannable(what: str, name: str, at: str) -> NoReturn:
    raise Refusal(
        Cause.UNSUPPORTED,
        f"the {what} {excerpt(name)!r} could bring the model images that the firewall cannot scan. "
        "Its operator can let it through with --allow-field.",
        at,
    )


def _put_data_uri(holder: Any, key: Any, media_type: str, data: str) -> None:
    holder[key] = f"data:{media_type};base64,{data}"


def _put_base64(holder: Any, key: Any, media_type: str, data: str) -> None:
    holder[key] = data


def _put_source(part: dict[str, Any], media_type: str, data: str) -> None:
    part["source"] = {"type": "base64", "media_type": media_type, "data": data}
