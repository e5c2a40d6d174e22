"""The faults that a record can show. Each function gives the evidence and the cure, or None. Causes come first."""

import math
import statistics
from collections.abc import Callable

import numpy as np

from paceline.reporting.diagnosis import Action, Diagnosis, Finding, Input
from paceline.training.diagnosis.case import Case
from paceline.training.diagnosis.record import Record

METRICS = ("approx_kl", "entropy_loss", "value_loss", "critic_loss", "actor_loss", "loss", "ent_coef")
"""Those of an algorithm's that say something here."""
ENDINGS = 4
"""So many episodes of just the same length make a time limit likely."""

_SAMPLES = 50
_FEW_INPUTS = 32
"""Among more, some idle ones are usual."""
_BINS, _MOST_CHOICES, _MOST_SHOWN = 10, 32, 64
_NORMALIZE = "Set normalize=True"
_RESCALE = "Give the env actions from -1 to 1, as gymnasium.wrappers.RescaleAction does."

_FAULTS: dict[str, Callable[[Case], str | None]] = {}


def _fault(function: Callable[[Case], str | None]) -> Callable[[Case], str | None]:
    _FAULTS[function.__name__] = function
    return function


def diagnose(case: Case) -> Diagnosis:
    findings = [Finding(kind, message) for kind, look in _FAULTS.items() if (message := look(case))]
    name, baseline = next(((name, each.mean) for name, each in case.baselines.items()), ("", None))
    return Diagnosis(case.record.steps, findings, baseline, name, _inputs(case), _actions(case))


def _inputs(case: Case) -> list[Input]:
    seen = case.record.inputs
    columns = [each[:_MOST_SHOWN].tolist() for each in (seen.low, seen.high, seen.typical)] if seen.count else [[]]
    return [Input(*row) for row in zip(case.inputs.names, *columns, strict=False)]


def _actions(case: Case) -> list[Action]:
    actions, columns = [], case.actions
    for i, values in enumerate(case.recent_actions.T[:_MOST_SHOWN] if len(case.recent_actions) else ()):
        low, high = columns.bounds[:, i].tolist()
        low, high = (low, high) if math.isfinite(high - low) else (float(values.min()), float(values.max()))
        bins = _BINS if columns.are_quantities[i] else int(min(high - low + 1, _MOST_CHOICES))
        places = np.nan_to_num((values - low) * (bins / (high - low or 1))).clip(0, bins - 1).astype(int)
        actions.append(
            Action(columns.names[i], low, high, (np.bincount(places, minlength=bins) / len(values)).tolist())
        )
    return actions


def _named(names: list[str], chosen: np.ndarray) -> str:
    first, *others = (names[i] for i in np.flatnonzero(chosen))
    return first + ("" if not others else f" and {others[0]}" if len(others) == 1 else f" and {len(others)} more")


# The env


@_fault
def input_scale(case: Case) -> str | None:
    if (seen := case.record.inputs).count < _SAMPLES or not case.raw_inputs.any():
        return None
    spread, names = seen.high - seen.low, case.inputs.names
    large = case.raw_inputs & (seen.typical > (30 if case.is_struggling else 100))
    small = case.raw_inputs & (spread < 1e-3) & (spread > 1e-6 * seen.largest) & (spread > 1e-14)
    counts_small = case.is_late and (case.is_struggling or case.inputs.count <= _FEW_INPUTS)
    if not (large.any() or (counts_small and small.any())) or (case.may_scale_inputs and not case.is_struggling):
        return None
    if large.any():
        evidence = f"The typical size of {_named(names, large)} is up to {seen.typical[large].max():,.5g}"
        return f"{evidence}, and networks need inputs near 1. {_NORMALIZE}, or scale that in the env."
    evidence = f"The whole range of {_named(names, small)} is only {spread[small].max():.2g}"
    return f"{evidence}, too little for a network to notice. Scale that in the env to a range near 1."


@_fault
def reward_scale(case: Case) -> str | None:
    rewards, returns = case.record.rewards, case.record.returns
    if rewards.count < _SAMPLES:
        return None
    is_raw = case.parts.learner.policy.normalizer.returns is None
    if is_raw and case.as_learned(rewards.typical) > (30 if case.is_struggling else 300):
        evidence = (
            f"Rewards are typically of size {rewards.typical:,.5g}, and a critic learns best when they are near 1"
        )
        return f"{evidence}. {_NORMALIZE}, or divide them by {_round(rewards.typical)} in the env."
    has_looked_long = case.is_late or (returns.count >= 10 and is_raw)
    is_small = 0 < case.as_learned(rewards.largest) < (0.01 if case.is_struggling else 0.001)
    if has_looked_long and is_small and case.as_learned(returns.largest) < 1:
        evidence = f"The largest reward seen is of size {rewards.largest:.2g}, which an untrained critic's noise drowns"
        return f"{evidence}. Multiply the rewards by {_round(1 / rewards.largest)} in the env."
    return None


def _round(factor: float) -> str:
    return f"{float(f'{factor:.0e}'):,.0f}"


@_fault
def constant_input(case: Case) -> str | None:
    record, (low, high) = case.record, case.inputs.bounds
    if record.inputs.count < _SAMPLES or not case.is_late:
        return None
    constant = record.inputs.low == record.inputs.high
    evidence = f"in {record.inputs.count:,} observations from all over the run"
    if constant.all():
        return f"The observation was the same {evidence}, so the agent is blind. Have step return the new state."
    if record.is_binary.sum() > case.inputs.count / 2:  # a flag among many may well stay unset
        constant &= ~record.is_binary
    constant &= low < high
    if constant.any() and (case.inputs.count <= _FEW_INPUTS or constant.mean() > 0.9):
        cure = "If it should vary, see that the env updates it. If not, leave it out."
        return f"{_named(case.inputs.names, constant)} never changed {evidence}. {cure}"
    return None


@_fault
def no_reward(case: Case) -> str | None:
    rewards, returns = case.record.rewards, case.record.returns
    if not (case.is_late and rewards.count >= _SAMPLES):
        return None
    is_raw = not math.isnan(case.reward_factor)
    is_flat = returns.count >= 3 and returns.low == returns.high and (rewards.low == rewards.high or not is_raw)
    if (is_flat and case.record.is_from_scratch) or rewards.largest == returns.largest == 0:
        ending = f", and every episode a return of {returns.low:.5g}" if returns.count else ""
        return (
            f"In {case.record.steps:,} steps, every step that was looked at had the same reward{ending}. The agent has "
            "nothing to learn from. Reward steps toward the goal, or start some episodes near it."
        )
    return None


def looks_like_a_limit(record: Record) -> bool:
    endings = record.endings
    is_frequent = endings.terminated >= max(ENDINGS, record.returns.count / 50)
    return endings.length >= 5 and is_frequent and not endings.truncated


@_fault
def time_limit(case: Case) -> str | None:
    endings = case.record.endings
    if not looks_like_a_limit(case.record) or endings.last_inputs.count < ENDINGS or endings.others < _SAMPLES:
        return None
    is_rare = endings.alike <= 3 * endings.others / endings.length + 3
    if (is_rare & (endings.last_inputs.low == endings.last_inputs.high)).any():  # that input tells the time
        return None
    return (
        f"{endings.terminated:,} episodes terminated at exactly {endings.length:,} steps, none went further, and no "
        "input tells the time. The agent learns that nothing can follow states that look like any other. Return "
        "terminated=False and truncated=True at a time limit, or put the time left in the observation."
    )


# The agent


@_fault
def policy_still(case: Case) -> str | None:
    readings = case.record.readings
    if case.is_late and not case.parts.clock.n_updates:
        return f"There was no update in {case.record.steps:,} steps. Lower learning_starts or n_steps, or train longer."
    if case.is_late and (case.record.is_from_scratch or case.unbeaten) and (travel := _travel(case)) < 1e-3:
        rate = case.parts.learner.numbers["learning_rate"]
        evidence = f"The networks' biases have moved by only {travel:.1g} in {readings[-1].updates:,} updates"
        return f"{evidence}. Raise learning_rate, which is now {rate:.2g}, to 3e-4 or so."
    if case.unbeaten and 0 <= (kl := max(each.means.get("approx_kl", -1) for each in readings)) < 2e-5:
        return f"No update has moved the policy by a KL of over {kl:.1g}. Raise learning_rate, clip_range or target_kl."
    return None


def _travel(case: Case) -> float:
    known = [each.travel for each in case.record.readings if not math.isnan(each.travel)]
    return math.hypot(*known) if len(known) >= 3 else math.nan


@_fault
def policy_jumps(case: Case) -> str | None:
    readings, cure = case.record.readings, "Lower learning_rate to 3e-4 or less"
    kls = sorted(each.means["approx_kl"] for each in readings if "approx_kl" in each.means)
    if len(kls) >= 3 and (kls[-1] > (0.3 if case.is_struggling else 5) or statistics.median(kls) > 0.5):
        evidence = f"Updates have moved the policy by a KL of up to {kls[-1]:.2g}, where 0.01 to 0.05 is usual"
        return f"{evidence}. {cure}, or set target_kl=0.03."
    if case.is_struggling and (travel := _travel(case)) > 0.7:
        return f"The networks' biases have moved by {travel:.2g}, where under 0.3 is usual. {cure}."
    return None


@_fault
def critic_diverges(case: Case) -> str | None:
    record, numbers = case.record, case.parts.learner.numbers
    if record.rewards.count < _SAMPLES or math.isnan(case.reward_factor):
        return None
    bonus = np.nan_to_num(case.mean_of("ent_coef")) * 3 * case.actions.count
    step = max(case.as_learned(record.rewards.largest), 1) + bonus
    horizon = 1 / (1 - numbers["gamma"]) if numbers["gamma"] < 1 else record.endings.length or record.steps
    bound = max(step * horizon, record.returns.largest * case.reward_factor)
    if case.is_on_policy:
        error, limit = math.sqrt(case.mean_of("value_loss")), 3 * bound
    else:
        huber = case.mean_of("loss") / getattr(case.parts.learner.policy, "n_quantiles", 1)
        error, limit = np.fmax(np.sqrt(case.mean_of("critic_loss")), huber), max(0.3 * bound, 10 * step)
    value = abs(case.mean_of("actor_loss"))
    if not (error > limit or value > 3 * bound):
        return None
    evidence = (
        f"The critic's errors are near {error:,.3g}" if error > limit else f"The critic's values are near {value:,.3g}"
    )
    cure = "Lower learning_rate, and keep gamma below 1."
    cure += "" if case.is_on_policy else " Let the target network follow more slowly, by tau or target_update_interval."
    return f"{evidence}, though no return can be much over {bound:,.3g}. {cure}"


@_fault
def critic_explains_nothing(case: Case) -> str | None:
    known = [each.explained_variance for each in case.record.readings if not math.isnan(each.explained_variance)]
    may_be_perfect = not case.record.is_from_scratch and case.recent.episodes and not case.recent.variance
    if not case.is_late or len(known) < 5 or case.record.endings.length == 1 or may_be_perfect:
        return None
    is_untrained = all(each.dead_share == 1 and "value" in each.dead_layer for each in case.latest)
    is_idle = (is_untrained or statistics.median(map(abs, known)) < 0.03) and max(known) < 0.1
    if is_idle if not case.unbeaten else abs(statistics.median(known[-5:])) < 0.03:
        return (
            f"The critic explains {statistics.median(known[-5:]):z.0%} of the variance of its targets, so advantages "
            f"are mostly noise. {_NORMALIZE}, and see that vf_coef and critic_learning_rate aren't near 0."
        )
    return None


def _is_constant(case: Case) -> bool:
    """Whether the policy does one thing, whatever it sees."""
    actions, seen = case.recent_actions, case.record.inputs
    if not case.is_late or len(actions) < _SAMPLES or (seen.low == seen.high).all():
        return False
    low, high = case.actions.bounds
    sides = np.where(case.actions.are_quantities, np.trunc(4 * (actions - low) / (high - low) - 2).clip(-1, 1), actions)
    usual = np.median(sides, axis=0)
    is_decided = (usual != 0) | ~case.actions.are_quantities  # for a quantity, the one thing is an outer quarter
    return bool(is_decided.all() and (sides == usual).all(axis=1).mean() >= 0.97)


@_fault
def entropy_collapse(case: Case) -> str | None:
    are_quantities, entropy = case.actions.are_quantities, -case.mean_of("entropy_loss")
    explores_by = (
        "exploration_final_eps" if hasattr(case.parts.learner.settings, "exploration_final_eps") else "ent_coef"
    )
    is_harmful = case.is_struggling or case.parts.learner.numbers.get("ent_coef", 0) < 0
    if not are_quantities.any() and _is_constant(case):
        evidence = "The policy takes the same action at 97% of its steps or more"
    elif is_harmful and entropy < (-2.5 * are_quantities.sum() if are_quantities.any() else 0.1):
        evidence = f"The policy's entropy is down to {entropy:.2g}"
    else:
        return None
    start = ", and keep policy_kwargs' log_std_init near 0" if are_quantities.any() else ""
    return f"{evidence}, so it has stopped exploring. Raise {explores_by} to 0.01 or more, lower learning_rate{start}."


@_fault
def actions_at_bounds(case: Case) -> str | None:
    (low, high), actions = case.actions.bounds, case.recent_actions
    if len(actions) < _SAMPLES or not case.is_late:
        return None
    shares = (np.abs((actions - low) / (high - low) - 0.5) > 0.4).mean(axis=0)
    is_harmful = (case.is_struggling or _is_constant(case)) | (case.is_on_policy & (high - low < 0.3))
    if (stuck := case.actions.are_quantities & is_harmful & (shares > 0.75)).any():
        return (
            f"Of the latest values of {_named(case.actions.names, stuck)}, {shares[stuck].min():.0%} lie at the "
            f"bounds, where a small change has no effect. {_RESCALE} If it has those, set normalize=True and lower "
            "learning_rate."
        )
    return None


@_fault
def action_scale(case: Case) -> str | None:
    (low, high), actions = case.actions.bounds, case.recent_actions
    if len(actions) < _SAMPLES or not case.is_late:
        return None
    shares = np.ptp(actions, axis=0) / (high - low)
    are_wide = case.actions.are_quantities & (high - low > 20) & (low == -high)
    if (narrow := are_wide & (shares > 0) & (shares < (0.1 if case.unbeaten else 0.02))).any():
        names = _named(case.actions.names, narrow)
        return f"The latest values of {names} cover only {shares[narrow].max():.1%} of the range. {_RESCALE}"
    return None


@_fault
def dead_units(case: Case) -> str | None:
    is_harmful = case.is_struggling or _is_constant(case)
    moving = [each for each in case.latest if each.travel > (1e-7 if is_harmful else 1e-3)]
    if len(moving) < 2 or not case.is_late or _travel(case) < 1e-3:
        return None
    if (last := min(moving, key=lambda each: each.dead_share)).dead_share >= (0.9 if is_harmful else 1):
        return (
            f"{last.dead_share:.0%} of the units of {last.dead_layer} get no gradient. Lower learning_rate and set "
            "normalize=True, or set policy_kwargs' activation_fn to LeakyReLU."
        )
    return None


# The outcome


@_fault
def fall_from_best(case: Case) -> str | None:
    if not (best := case.lost_best):
        return None
    return (
        f"The return in training has fallen from {best.mean:,.4g} to {case.recent.mean:,.4g}. Keep the best model, "
        "with eval_env= or --eval-every, or let learning_rate fall to 0, as lin_3e-4 does."
    )


@_fault
def no_gain(case: Case) -> str | None:
    if not case.unbeaten or case.lost_best:
        return None
    return (
        f"After {case.record.steps:,} steps the return is {case.recent.mean:,.4g}, no clear gain over the "
        f"{case.baselines[case.unbeaten].mean:,.4g} of {case.unbeaten}. Mend any other finding first. Otherwise "
        "see that actions affect the reward and that the observation shows what matters, or try paceline train auto."
    )
