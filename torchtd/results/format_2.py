"""Format 2, which release 0.2 wrote, as format 3. Files are converted as they are read."""

import numpy as np
import torch

from torchtd import exact
from torchtd.results.curves import CURVES
from torchtd.results.record import RunRecord

Tensors = dict[str, torch.Tensor]

_NEW_SCORES = ("stochastic_return", "stochastic_reward_per_step")
_REGRET_CURVE = CURVES + "charts/regret"


def results(saved: Tensors, record: RunRecord) -> Tensors:
    """Its regret ignored a time limit, so it must not pass for today's."""
    if "greedy_return" in saved:  # it has been scored, and is not to be scored again
        saved = saved | dict.fromkeys(_NEW_SCORES, saved["greedy_return"] * torch.nan)
    if not record.has_episodic_regret:
        return saved
    old = {"regret", _REGRET_CURVE, "mean/charts/regret"} & saved.keys()
    renamed = {name.replace("regret", "discounted_regret"): saved[name] for name in old}
    kept = {name: each for name, each in saved.items() if name not in old}
    if "regret" in old:
        kept["regret"] = saved["regret"] * torch.nan
    return kept | renamed


def checkpoint(saved: Tensors, record: RunRecord, learners: np.ndarray) -> Tensors:
    """Under a time limit, the regret so far is worked out again from the returns so far."""
    if not (record.mdp and record.has_episodic_regret):
        return saved
    best = torch.zeros(len(learners), dtype=torch.float64, device="cpu")
    for mdp, which in record.mdp.in_force(learners, 0):
        best[which] = exact.optimal_return(mdp)
    episodes = saved[CURVES + "progress/episodes"]
    ended = episodes.diff(prepend=episodes.new_zeros(len(episodes), 1))
    lost = ended * (best[:, None] - saved[CURVES + "charts/episodic_return"])
    return saved | {
        "metrics/total_regret": best * saved["clock/episodes"] - saved["metrics/total_return"],
        "regret/best_return": best,
        _REGRET_CURVE: lost.where(ended > 0, 0).cumsum(1).float(),
    }
