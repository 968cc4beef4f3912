"""Does padding enter a loss through the mean or spread of its returns?"""

import numpy as np
from numpy import ndarray

from recurl.auditing.findings import Finding, fault
from recurl.auditing.sites import Site
from recurl.auditing.twins.credit import Credit
from recurl.auditing.twins.experiments import Experiments
from recurl.auditing.twins.pairings import Key

_FIX = (
    "Take the mean and the standard deviation over the real steps alone: x[mask].mean(), or "
    "recurl.sequences.masked_mean."
)


def check_statistics(lab: Experiments, credits: list[Credit]) -> Finding | None:
    """When every reward changes, every real step's return does. What stays is padding."""
    taken = [statistic for found in lab.control for statistic in found.statistics]
    # The mean of a mask beside it turns a mean over all rows into one over the real rows.
    masks = {values.shape for *_, values in taken if np.array_equal(np.unique(values), (0, 1))}
    if all(values.shape in masks for *_, values in taken):
        return None
    twin = lab.run(lab.rewards(lab.played), may_stop=True)
    again = [statistic for found in twin for statistic in found.statistics]
    padded: dict[tuple[Key, Site], list[int]] = {}
    for (key, site, values), (other, _, new) in zip(taken, again, strict=False):
        if key == other and values.shape == new.shape and values.shape not in masks:
            still = (values == new).squeeze()
            if still.any() and not still.all():
                padded.setdefault((key, site), []).append(max(map(_vote, (still, still.T))))
    for (key, site), votes in padded.items():
        if sum(votes) > 0:
            shifted = lab.run((), may_stop=True, shifted=key)  # or is it only logged?
            for credit in credits:
                if np.nan_to_num(credit.pairs.change(shifted)).any():
                    message = (
                        f"This `{key[-1]}` includes padded steps, and real steps' targets use it."
                    )
                    used = [("used at", credit.pairs.operation.stack[0])]
                    return fault("padding-in-loss", site, message, _FIX, used)
    return None


def _vote(still: ndarray) -> int:
    """1 if [T, B] flags look like padding: at the ends of columns alone, in runs of unequal length.

    -1 if some lie elsewhere. 0 if the runs differ by one row at most, as a last row that holds no
    reward would make them.
    """
    if not (still[1:] >= still[:-1]).all():
        return -1
    runs = still.sum(0)
    partial = runs[runs < len(still)]
    return int(len(partial) > 0 and np.ptp(partial) > 1)
