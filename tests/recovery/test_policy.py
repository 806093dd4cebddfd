"""The policy under random faults."""

import random
from typing import get_args

import pytest

from lightning_nanguard.base.step import Position
from lightning_nanguard.case import Case
from lightning_nanguard.checks.failure import BadInput, Failure, Poison, Sign
from lightning_nanguard.options import Action, Options
from lightning_nanguard.recovery.policy import Policy

GOAL = 60
KINDS = {
    "plain": {"failure": Failure(sign=Sign("loss"), index=0)},
    "spike": {"failure": Failure(sign=Sign("spike"), index=0)},
    "bad_data": {"failure": Failure(sign=Sign("loss"), index=0, inputs=(BadInput(0, "batch", "NaN", 0),))},
    "poisoned": {"poison": Poison(check="parameter", kind="NaN", tensor="weight", owner="weight")},
}


def simulate(rng, action):
    options = Options(
        action=action,
        patience=rng.randint(1, 6),
        max_consecutive_skips=rng.randint(1, 20),
        max_rollbacks=rng.randint(0, 4),
        snapshot_every=rng.randint(1, 15),
    )
    policy, capacity = Policy(options), rng.randint(0, 4) * options.takes_snapshots
    rate, wall = rng.choice([0.02, 0.3, 0.9]), rng.choice([GOAL, rng.randint(0, GOAL)])
    step, snapshots, dropped, strikes, rollbacks, furthest = 0, [], 0, 0, 0, -1
    # Each budget of rollbacks buys at least one step of progress, and each step costs a bounded number of tries.
    for _ in range(GOAL * GOAL * 5 * 20):
        if step == GOAL:
            return
        if capacity and step % options.snapshot_every == 0 and step not in snapshots:
            snapshots = [*snapshots, step][-capacity:]
        if step < wall and rng.random() > rate:
            policy.on_good_step()
            step, dropped, strikes = step + 1, 0, 0
            continue
        kind = rng.choice(["bad_data", "bad_data", "poisoned", "spike", "plain", "plain"])
        decision = policy.plan(
            Case(position=Position(0, step, 0), step=step, **KINDS[kind]), snapshots, True, lambda: None
        )
        dropped, strikes = dropped + 1, strikes + (kind != "bad_data")
        assert decision.restore is None or decision.restore in snapshots
        if action == "warn":
            assert (decision.outcome, decision.restore) == ("warned", None)
            step += 1
        elif decision.outcome in ("raised", "stopped"):
            assert kind != "poisoned" or decision.restore == (snapshots[-1] if snapshots else None)
            return
        else:
            assert action in ("auto", "skip", "rollback")
            assert dropped < options.max_consecutive_skips
        if decision.outcome == "skipped":
            assert kind != "poisoned"
            assert kind == "spike" or action != "rollback" or not snapshots
            assert kind != "plain" or action != "auto" or strikes % options.patience or not snapshots
        if decision.outcome == "rolled_back":
            assert action == "rollback" or kind == "poisoned" or (kind != "bad_data" and strikes >= options.patience)
            rollbacks = 1 if step >= furthest + options.snapshot_every else rollbacks + 1
            assert rollbacks <= options.max_rollbacks
            step, strikes, furthest = decision.restore, 0, max(furthest, step)
            snapshots = [snapshot for snapshot in snapshots if snapshot <= step]
    pytest.fail("the run never ended")


@pytest.mark.parametrize("action", get_args(Action))
def test_policy_always_ends_and_keeps_its_limits(action):
    for seed in range(500):
        simulate(random.Random(seed), action)
