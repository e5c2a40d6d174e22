"""Gymnasium's vector wrappers change neither the transitions nor the reported returns, in any autoreset mode."""

import pytest
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics, TransformReward

from paceline import Sampler
from tests.probes import MODES
from tests.training.test_sampler import LENGTHS, assert_episodes_are_whole, counters, rows_of, zeros

WRAPPERS = {
    "statistics": RecordEpisodeStatistics,
    "list": DictInfoToList,
    "list of statistics": lambda env: DictInfoToList(RecordEpisodeStatistics(env)),
    "statistics twice": lambda env: RecordEpisodeStatistics(RecordEpisodeStatistics(env, stats_key="inner")),
}


def assert_true_returns(sampler):
    for env, lengths in enumerate(LENGTHS):
        found = [(each.length, each.total_reward) for each in sampler.episodes if each.env_index == env]
        assert found[:4] == [(n, n * (n + 1) / 2) for n in (lengths * 4)[:4]]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_of_infos_changes_nothing(wrapper, mode):
    sampler = Sampler(WRAPPERS[wrapper](SyncVectorEnv(counters(), autoreset_mode=mode)), zeros, kept := [])
    sampler.collect(30)
    assert_episodes_are_whole([row for step in kept for row in rows_of(step)])
    assert [info["time"] for step in kept for info in step.infos] == [x for step in kept for x in step.reward]
    assert_true_returns(sampler)


@pytest.mark.parametrize("mode", MODES)
def test_returns_are_those_from_below_a_wrapper_that_shapes_rewards(mode):
    recorded = RecordEpisodeStatistics(SyncVectorEnv(counters(), autoreset_mode=mode))
    sampler = Sampler(TransformReward(recorded, lambda reward: reward / 10), zeros)
    sampler.collect(30)
    assert_true_returns(sampler)
