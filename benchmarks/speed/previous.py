"""Time the earlier release whose package is in the directory EVENHAND_PREVIOUS."""

import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.speed.process import run_python

_AUDIT_SCRIPT = """
import json, sys, time, pandas as pd
sys.path.insert(0, sys.argv[1])
import evenhand as eh
table, options = pd.read_parquet(sys.argv[2]), json.loads(sys.argv[3])
eh.audit(table.head(2000), **options | {"explain": False})
started = time.perf_counter()
eh.audit(table, **options)
print(eh.__version__, time.perf_counter() - started)
"""


def time_previous_release(table: pd.DataFrame, options: dict) -> Iterator[dict]:
    """Yield `peer` and the warm `peer_seconds` of a `Comparison`, if such a release is set."""
    if package_directory := os.environ.get("EVENHAND_PREVIOUS"):
        with tempfile.TemporaryDirectory() as directory:
            table.to_parquet(path := Path(directory, "table.parquet"))
            version, seconds = run_python(
                "-c", _AUDIT_SCRIPT, package_directory, path, json.dumps(options)
            ).output.split()
        yield {"peer": f"Evenhand {version}", "peer_seconds": float(seconds)}
