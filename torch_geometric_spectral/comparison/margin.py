"""Tells how large a lead must be before chance cannot explain it.

Chance enters twice: in the seeds, and in which nodes or graphs happen to be tested. The
spread over the seeds misses the second, because all seeds may share one small test set.
We estimate it by the delete-a-group jackknife (Kott 2001, "The delete-a-group
jackknife"), which serves every metric. All members of the test sets are dealt into
groups, and each model is scored again without each group in turn. A member keeps its
group in all seeds, so testing it again does not count as new evidence.
"""

import math

import numpy as np
import scipy.stats
import torch
from torch import Tensor

_MOST_GROUPS = 40
_CONFIDENCE = 0.95  # This is one-sided.
# With fewer members in the test sets, even winning on each of them is within chance.
FEWEST_MEMBERS = 5


def deal_groups(members: Tensor) -> Tensor:
    """Returns a random group for each of these distinct ids, indexed by the id."""
    groups = torch.zeros(int(members.max()) + 1, dtype=torch.long)
    return groups.index_put_([members], torch.randperm(len(members)) % _MOST_GROUPS)


def chance_margin(of_seeds: np.ndarray, of_groups: np.ndarray, members: int) -> float:
    """Returns the mean lead that two equally good models exceed in at most 5% of
    comparisons. It is infinite if the evidence is too little to tell.

    Args:
        of_seeds: One model's lead over the other, in each seed.
        of_groups: Its mean lead over all seeds, without each group.
        members: The number of distinct nodes or graphs that were tested.
    """
    seeds, groups = len(of_seeds), len(of_groups)
    if seeds < 2 or members < FEWEST_MEMBERS or np.isnan(of_groups).any():
        return math.inf
    from_seeds = of_seeds.var(ddof=1) / seeds
    # As in McNemar's test, the members' leads vary about 0, the mean that they would
    # have by chance. Otherwise a few members that all agree would show no variance.
    from_members = (groups - 1) * of_groups.var() + of_seeds.mean() ** 2 / members
    if (variance := from_seeds + from_members) == 0:
        return 0.0
    # These are the degrees of freedom of Welch and Satterthwaite.
    share = from_seeds / variance
    freedom = 1 / (share**2 / (seeds - 1) + (1 - share) ** 2 / (groups - 1))
    return float(scipy.stats.t.ppf(_CONFIDENCE, freedom) * math.sqrt(variance))
