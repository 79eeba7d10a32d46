"""Gather every reason to refuse an adapter, and word them as one message."""

from attrs import define, field

from harness.errors import AdapterRefused

_SHOWN = 4


@define
class Reasons:
    _details: dict[tuple[str, str], list[str]] = field(factory=dict)

    def add(self, reason: str, detail: str = "", cause: str = "") -> None:
        """Details of the same reason and likely cause are listed together."""
        self._details.setdefault((reason, cause), []).extend([detail] if detail else [])

    def raise_if_any(self) -> None:
        paragraphs = [_word(*key, details) for key, details in self._details.items()]
        if len(paragraphs) == 1:
            raise AdapterRefused(f"adapter refused: {paragraphs[0]}")
        if paragraphs:
            listed = "".join(f"\n- {paragraph}" for paragraph in paragraphs)
            raise AdapterRefused(f"adapter refused, for {len(paragraphs)} reasons:{listed}")


def _word(reason: str, cause: str, details: list[str]) -> str:
    lines = [reason, *(f"    {detail}" for detail in details[:_SHOWN])]
    if len(details) > _SHOWN:
        lines.append(f"    and {len(details) - _SHOWN} more")
    return "\n".join([*lines, f"  {cause}"] if cause else lines)
