"""The statistics of a `VecNormalize`, moved into the policy that was trained under it."""

import copy
import os
import warnings
from typing import Any

import numpy as np
import torch

from paceline import archive, extensions
from paceline.errors import SettingError, SpaceError
from paceline.policies.alterations import note_structure
from paceline.policies.networks.base import NetworkPolicy
from paceline.policies.networks.normalizer import Normalizer
from paceline.policies.policy import Policy
from paceline.policies.recipes import arguments_of
from paceline.spaces import Layout


def with_statistics(policy: Policy, stats: Any) -> Policy:
    """Neither choice is a safe default: the caller may feed the file raw observations, or normalise them first."""
    answers = {getattr(part, "was_normalized", False) for part in policy.modules()} if stats is None else set()
    if True in answers:
        raise SettingError(
            "This policy was trained under VecNormalize, whose statistics it doesn't hold. Pass that wrapper or its "
            "file as stats= to put them in the exported file, or stats=False if you will normalise the observations."
        )
    if None in answers:
        warnings.warn(
            "This policy comes from a file that doesn't tell whether it was trained under VecNormalize. If it was, "
            "pass the statistics as stats= or --stats. If not, stats=False or --no-stats says so.",
            stacklevel=1,
        )
    if stats is None or stats is False:
        return policy
    if isinstance(stats, str | os.PathLike):
        with archive.reading(stats, "normalization") as content:
            statistics = content
    elif (wrapper := extensions.normalization_of(stats)) is not None:
        statistics = wrapper.state_dict()
    else:
        raise SettingError(f"stats must be a VecNormalize, the path of its file, or False, not {stats!r:.100}.")
    move_into(policy := copy.deepcopy(policy), statistics)
    return policy


def move_into(policy: Policy, statistics: dict[str, Any]) -> dict[str, Any]:
    """Has `policy` normalise as the wrapper did. Gives the `normalize` setting that says so."""
    if not isinstance(policy, NetworkPolicy) or len(policy.normalizer.observations):
        raise SettingError("This policy normalises its observations itself, or can't. Leave out the statistics.")
    options = {name: statistics[name] for name in ("norm_obs", "norm_reward", "clip_obs", "clip_reward", "epsilon")}
    keys, saved = statistics["norm_obs_keys"], statistics["obs_rms"]
    if keys is not None:
        options["norm_obs_keys"] = list(keys)
        by_name = {f"observation.{key}": saved[key] for key in keys}
    else:
        by_name = {"observation": saved} if statistics["norm_obs"] else {}
    normalizer = Normalizer(policy.observation_space, **options)
    names = list(Layout(policy.observation_space, "observation").leaves)
    ours = {names[int(i)]: moments for i, moments in normalizer.observations.items()}
    shapes = {name: each["mean"].shape for name, each in by_name.items()}
    if shapes != {name: each.mean.shape for name, each in ours.items()}:
        raise SpaceError(f"The statistics are of {shapes}, which doesn't fit the space {policy.observation_space}.")
    returns = [] if normalizer.returns is None else [(normalizer.returns, statistics["ret_rms"])]
    for moments, values in [*((ours[name], by_name[name]) for name in ours), *returns]:
        moments.load_state_dict({name: torch.tensor(np.asarray(value)) for name, value in values.items()})
    policy.normalizer, policy.was_normalized = normalizer.eval(), False
    arguments_of(policy)[1]["normalize"] = options
    note_structure(policy)
    return options
