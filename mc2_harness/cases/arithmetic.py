"""The words with which a user declares how a kernel computes."""

import re

from mc2_harness.cases.cells import CellError, plain_text

FLUSH, TRUNCATE, SPLIT_K, FP32_RANK_SUM = WORDS = ("flush", "truncate", "split-k", "fp32-rank-sum")
# Each of these allows a kernel something. The other word demands something.
ALLOWANCES = (FLUSH, TRUNCATE, SPLIT_K)


def words_in(text: str) -> tuple[str, ...]:
    """In the order of WORDS. The text separates them with commas or spaces, and may be a list in brackets."""
    given = re.findall(r"""[^][(),;+'"\s]+""", plain_text(text).lower().replace("_", "-"))
    for word in given:
        if word not in WORDS:
            raise CellError(word, f"any of {', '.join(WORDS)}")
    return tuple(word for word in WORDS if word in given)
