"""The way that each pair of a token and one of its experts takes, as one rank sees it."""

from collections.abc import Sequence

import numpy as np

from op_class.parts.expert_routing import Ids


class Traffic:
    def __init__(self, ids: Sequence[Ids], experts: int, rank: int) -> None:
        """`ids` holds each rank's active tokens. Every rank hosts so many experts."""
        own = ids[rank].ravel()
        self.tokens, top_k = ids[rank].shape
        leaving = own.argsort(kind="stable")
        self.token_of_sent = leaving // max(top_k, 1)
        self.sent = np.bincount(own // experts, minlength=len(ids)).tolist()
        self.by_token = leaving.argsort()
        """Puts the rows that come back in the order of the ids."""

        arriving = [np.sort(each[each // experts == rank]) % experts for each in ids]
        self.received = [len(each) for each in arriving]
        local = np.concatenate(arriving)
        self.by_expert = local.argsort(kind="stable")
        self.by_source = self.by_expert.argsort()
        self.counts = np.bincount(local, minlength=experts)
