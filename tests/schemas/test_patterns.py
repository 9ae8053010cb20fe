import re

import pytest

from rho_fsm.schemas.patterns import texts_matching


@pytest.mark.parametrize(
    "pattern",
    [
        r"^[A-Z]{2,3}-\d{4,}$",
        r"(?i)\A(?P<kind>ord|inv)(?:-[^]\s]+?)*\Z",
        r"^(?!x)\+?(\d{2}\.){2}\x41[é]$",
        r"^[\w.+-]+@\w+\.(com|org)$",
    ],
)
def test_several_texts_match_a_usual_pattern(pattern):
    texts = texts_matching(pattern, 7)
    assert len(texts) > 1 and all(re.search(pattern, text) and len(text) >= 7 for text in texts)


@pytest.mark.parametrize("pattern", ["(", r"\p{L}", r"^(a)\1$"])
def test_a_pattern_that_is_not_understood_gives_none(pattern):
    assert texts_matching(pattern, 0) == []
