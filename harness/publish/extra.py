"""The libraries of the `publish` extra."""

from harness.errors import require_extra

TO_DRAW = ("jinja2", "matplotlib")
TO_SIGN = ("model_signing", "OpenSSL")
TO_BUNDLE = ("cyclonedx", "huggingface_hub", "jsonschema", *TO_DRAW)


def require_publish_extra(modules: tuple[str, ...]) -> None:
    require_extra("publish", modules)
