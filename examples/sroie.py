"""Writes the data files of docs/training.md from a clone of zzzDavid/ICDAR-2019-SROIE."""

import argparse
import json
from pathlib import Path

# The receipts from 550 on are in neither file.
RECEIPTS = {"receipts.jsonl": range(450), "test.jsonl": range(450, 550)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=Path, help="its folder, into which the files are written")
    clone = parser.parse_args().clone
    for name, numbers in RECEIPTS.items():
        with (clone / name).open("w", encoding="utf-8") as file:
            for number in numbers:
                answer = json.loads((clone / f"data/key/{number:03}.json").read_bytes())
                row = {"file": f"data/img/{number:03}.jpg", "answer": answer}
                print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
