"""The libraries of the `publish` extra."""

from importlib.util import find_spec

from harness.errors import UsageError

TO_DRAW = ("jinja2", "matplotlib")
TO_SIGN = ("model_signing", "OpenSSL")
TO_BUNDLE = ("cyclonedx", "huggingface_hub", "jsonschema", *TO_DRAW)


def require_publish_extra(modules: tuple[str, ...]) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise UsageError(
            f"the `publish` extra is not installed (no {', '.join(missing)}): "
            "install it from where harness came, as `pip install 'WHEEL_OR_CHECKOUT[publish]'`"
        )
