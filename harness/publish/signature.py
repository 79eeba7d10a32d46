"""The OpenSSF model signature. `model_signing` does all of the cryptography."""

import base64
import contextlib
import io
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.errors import UsageError, one_line
from harness.identity.files import read_limited
from harness.identity.strict_json import load_object
from harness.publish.extra import TO_SIGN, require_publish_extra
from harness.publish.layout import ADDED_BY_A_HUB, SIGNATURE

PASSWORD_VARIABLE = "HARNESS_KEY_PASSWORD"
_CURVES = "in PEM, on the curve P-256, P-384 or P-521"
_LARGEST_KEY = 1 << 16


def load_signer(key: Path) -> Callable[[Path], None]:
    require_publish_extra(TO_SIGN)
    from model_signing import hashing, signing

    read_limited(key, _LARGEST_KEY)
    password = os.fsencode(os.environ.get(PASSWORD_VARIABLE, "")) or None
    try:
        config = signing.Config().use_elliptic_key_signer(private_key=key, password=password)
    except Exception as error:  # the type varies with what kind of key it is
        raise UsageError(
            f"{key} must be a private key {_CURVES}, with any password in {PASSWORD_VARIABLE}: "
            f"{one_line(error):.200}"
        ) from error
    ignored = hashing.Config().set_ignored_paths(paths=[SIGNATURE, *ADDED_BY_A_HUB])
    config.set_hashing_config(ignored)

    def sign(folder: Path) -> None:
        config.sign(folder, path := folder / SIGNATURE)
        path.write_bytes(_compact(json.loads(path.read_bytes())))

    return sign


def load_verifiers(keys: Sequence[Path]) -> dict[Path, Any]:
    return {key: _load_verifier(key) for key in keys}


def _load_verifier(key: Path) -> Any:
    require_publish_extra(TO_SIGN)
    from model_signing import hashing, verifying

    read_limited(key, _LARGEST_KEY)
    try:
        config = verifying.Config().use_elliptic_key_verifier(public_key=key)
    except Exception as error:  # the type varies with what kind of key it is
        raise UsageError(f"{key} must be a public key {_CURVES}: {one_line(error):.200}") from error
    # Links and added files have been judged already, by stricter rules than the library's.
    linked = hashing.Config().set_allow_symlinks(True)
    return config.set_hashing_config(linked).set_ignore_unsigned_files(True)


def covers(path: Path, files: Mapping[str, str]) -> bool:
    """Does it name just these files and digests? A valid signature may leave files out."""
    try:
        signature = load_object(content := read_limited(path), SIGNATURE)
        payload = load_object(base64.b64decode(signature["dsseEnvelope"]["payload"]), SIGNATURE)
        named = {one["name"]: one["digest"] for one in payload["predicate"]["resources"]}
        # No key covers these, so they have to be as the library writes them.
        [only] = signature["dsseEnvelope"]["signatures"]
        return named == files and content == _compact(signature) and not only.get("keyid")
    except (UsageError, AttributeError, LookupError, TypeError, ValueError):
        return False


def is_signed_by(verifier: Any, folder: Path) -> bool:
    """Only for a signature that `covers` the folder, since the library opens what it names."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # it prints its warnings there
            verifier.verify(folder, folder / SIGNATURE)
    except Exception:  # it has no type of its own for a refusal, and none may count as a pass
        return False
    return True


def _compact(signature: Any) -> bytes:
    return json.dumps(signature, separators=(",", ":"), ensure_ascii=False).encode()
