"""The table of a video's steps."""

import pytest
from helpers import record

from framecost.reports.formats.document import MISSING
from framecost.reports.pages.kinds import report_of


@pytest.mark.parametrize(
    ("macs", "flow_macs", "total"),
    [(10**9, None, "6.000"), (10**9, 2 * 10**9, "18.00"), (None, None, MISSING), (None, 2 * 10**9, MISSING)],
)
def test_the_total_macs_are_unknown_if_the_models_are(macs, flow_macs, total):
    steps_ms = {"decode": 1.0, "flow": 2.0, "forward": 3.0}
    video = record(kind="video", video="a.mp4", views=(2, 3), stages_ms=steps_ms, macs=macs, flow_macs=flow_macs)
    table = report_of([video]).main
    assert table.rows[-1][table.headers.index("GMACs per video")] == total
