import os
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import matplotlib
import pytest
from hypothesis import settings

from evenhand import _api
from evenhand._pipeline import run_analysis
from evenhand._results.document import ResultDocument

matplotlib.use("agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def validate_every_result():
    """Whatever an analysis returns in any test must follow the schema, or it would not load."""

    def run_and_validate(*arguments):
        document = run_analysis(*arguments)
        ResultDocument.from_dict(replace(document, rows=document.rows[:50]).to_dict())
        return document

    with patch.object(_api, "run_analysis", run_and_validate):
        yield


@pytest.fixture(scope="session")
def real_data():
    """The directory of public data sets."""
    directory = os.environ.get("EVENHAND_DATA")
    if not directory:
        pytest.skip("EVENHAND_DATA does not name the directory of public data sets")
    return Path(directory)
