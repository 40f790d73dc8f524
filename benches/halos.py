"""The halo finder's share of the time of the bundled pipelines that have whole boxes.

python benches/halos.py
"""

from __future__ import annotations

import json
import re

from harness import BINARY, ROOT, measured, scratch

UNITS = {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1.0}


def seconds(text: str) -> float:
    number, unit = re.split(r"(?<=\d)(?=[^\d.])", text)
    return float(number) * UNITS[unit]


if __name__ == "__main__":
    for name in ("first-halo", "cold-twin"):
        with scratch() as folder:
            flags = ["--out", f"{folder}/out", "-v", "--log-format", "json"]
            total, peak_bytes, output = measured(BINARY, "run", ROOT / f"pipelines/{name}.toml", *flags)
        lines = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        closed = [line["fields"] for line in lines if line.get("span", {}).get("name") == "halos"]
        finding = sum(seconds(fields["time.busy"]) for fields in closed)
        print(f"{name}: {total:.0f} s, {peak_bytes / 1e9:.1f} GB; {len(closed)} searches took {finding / total:.2%}")
