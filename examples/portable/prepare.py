"""Write rows.jsonl: is a number odd or even? Long numbers fill several of DeltaNet's chunks."""

import json
from pathlib import Path

ROWS, MOST_DIGITS = 400, 45


def row(index: int) -> dict[str, str]:
    digits = str(7 ** (index + 60))[: 4 + index % (MOST_DIGITS - 3)]
    answer = "odd" if int(digits) % 2 else "even"
    return {"prompt": " ".join(digits), "completion": f" is {answer}"}


if __name__ == "__main__":
    lines = (json.dumps(row(index)) + "\n" for index in range(ROWS))
    Path("rows.jsonl").write_bytes("".join(lines).encode())
