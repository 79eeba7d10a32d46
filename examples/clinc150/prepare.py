"""Write CLINC150's in-scope rows as data/{train,validation,test}.csv.

Usage: python prepare.py FOLDER, where FOLDER holds data_full.json and domains.json.
"""

import csv
import json
import sys
from pathlib import Path

SPLITS = {"train": "train", "validation": "val", "test": "test"}


def main(source: Path) -> None:
    rows = json.loads((source / "data_full.json").read_bytes())
    domains = json.loads((source / "domains.json").read_bytes())
    domain_of = {intent: domain for domain, intents in domains.items() for intent in intents}
    Path("data").mkdir(exist_ok=True)
    for split, key in SPLITS.items():
        with Path(f"data/{split}.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["text", "intent", "domain"])
            writer.writerows([text, intent, domain_of[intent]] for text, intent in rows[key])


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
