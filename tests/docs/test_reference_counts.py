import pytest
from reference_counts import CASES_BY_MODEL, check_counts


@pytest.mark.slow
@pytest.mark.parametrize("cases", CASES_BY_MODEL.values(), ids=CASES_BY_MODEL)
def test_every_exact_count_is_still_the_codes(cases):
    for case, records in cases.items():
        check_counts(case, records)
