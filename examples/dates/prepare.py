"""Write chats.jsonl: 600 dates as people write them, each answered in ISO 8601."""

import json
import random
from datetime import date, timedelta
from pathlib import Path

SPELLINGS = ("{0:%B} {0.day}, {0:%Y}", "{0.day} {0:%b} {0:%Y}", "{0:%A} {0.day} {0:%B %Y}")


def main() -> None:
    draw = random.Random(0)
    with Path("chats.jsonl").open("w", encoding="utf-8", newline="\n") as file:
        for _ in range(600):
            # `random` is the one method whose values every Python version shares.
            day = date(1950, 1, 1) + timedelta(days=int(draw.random() * 30_000))
            spelling = SPELLINGS[int(draw.random() * len(SPELLINGS))]
            turns = {"system": "Date?", "user": spelling.format(day), "assistant": day.isoformat()}
            messages = [{"role": role, "content": content} for role, content in turns.items()]
            file.write(json.dumps({"messages": messages}) + "\n")


if __name__ == "__main__":
    main()
