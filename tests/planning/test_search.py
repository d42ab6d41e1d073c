"""The search for a plan, as a pure function of a model's profile and some cards."""

import random
from dataclasses import replace

import pytest

from config import Config
from planning import devices, search, step_time
from planning.peak_memory import HEADROOM
from planning.records import Load, ModelProfile
from planning.technique_choice import technique_for

LAYERS, WIDTH, VOCAB, LENGTH = 12, 4096, 32_000, 1024
BLOCKS, TABLE = LAYERS * 12 * WIDTH**2, VOCAB * WIDTH
FULL = ModelProfile(
    parameters=BLOCKS + 2 * TABLE,
    trainable=BLOCKS + 2 * TABLE,
    shapes=[(12 * WIDTH, WIDTH)] * LAYERS + [(VOCAB, WIDTH)] * 2,
    muon=0,
    outside=2 * TABLE,
    tied=False,
    linear=BLOCKS,
    lora_sides=0,
    layers=LAYERS,
    width=WIDTH,
    vocab=VOCAB,
    length=LENGTH,
    usual_length=LENGTH,
    saved_per_row=LAYERS * LENGTH * WIDTH * 40,
    saved_once=0,
    bytes_per_number=2,
    frozen_bytes=2,
    bf16=True,
)
LORA = replace(FULL, trainable=2**24, shapes=[(2**12, 2**12)], can_stream=True, frozen_embedding=TABLE)


def some_job(seed):
    """Flags and a profile, for one to three cards that are often too small."""
    rng = random.Random(seed)
    lora = rng.random() < 0.5
    cards = tuple(rng.choice((3, 4, 6, 8, 12) if lora else (12, 16, 24, 48)) for _ in range(rng.randint(1, 3)))
    cfg = Config(cards=cards, lora=16 if lora else None, seq_len=LENGTH, batch_size=rng.choice((2, 8, 32)))
    return cfg, LORA if lora else FULL


def plans_for(cfg, profile):
    return list(search.all_plans(technique_for(cfg), profile, devices.team_of_cards(cfg, profile, 2**38)))


@pytest.mark.parametrize("seed", range(30))
def test_every_plan_fits_and_changes_only_what_keeps_the_result(seed):
    cfg, profile = some_job(seed)
    for plan in plans_for(cfg, profile):
        assert all(HEADROOM * own.total <= own.budget for own in plan.of_ranks())
        assert sum(plan.layers or [LAYERS]) == LAYERS and len(plan.loads) + len(plan.left_out) == len(cfg.cards)
        assert replace(plan.technique.cfg, shard="none", offload=False, pipeline=None) == cfg


@pytest.mark.parametrize("seed", range(30))
def test_larger_cards_lose_no_plan_and_no_speed(seed):
    cfg, profile = some_job(seed)
    small, large = plans_for(cfg, profile), plans_for(replace(cfg, cards=tuple(2 * gb for gb in cfg.cards)), profile)
    assert {plan.key for plan in small} <= {plan.key for plan in large} and large
    assert min(plan.seconds for plan in large) <= min((plan.seconds for plan in small), default=1e9)


@pytest.mark.parametrize("gigabytes", [10, 12, 16, 24])
def test_flags_that_fit_get_the_largest_micro_batch_and_no_saver(gigabytes):
    cfg = Config(cards=(gigabytes,), lora=16, batch_size=16)
    technique, team = technique_for(cfg), devices.team_of_cards(cfg, LORA, 2**38)
    (load,) = search.as_flagged(technique, LORA, team).loads
    assert load.profile == LORA and load.fullness <= 1 < search.fullness(technique, team, 0, Load(LORA, load.rows + 1))


@pytest.mark.parametrize("slower", [1, 1.5, 3, 20])
def test_no_other_cut_has_a_quicker_slowest_stage(slower):
    cfg = Config(cards=(99, 99), pipeline=2)
    technique, team = technique_for(cfg), devices.team_of_cards(cfg, FULL, 2**38)
    team.speeds[0] = replace(team.speeds[0], products=team.speeds[0].products / slower)

    def slowest(layers):
        loads = [Load(FULL, 1, stage, count) for stage, count in enumerate(layers)]
        return max(step_time.micro_seconds(technique, load, team.speeds[load.stage], LENGTH) for load in loads)

    best = min(slowest([first, LAYERS - first]) for first in range(1, LAYERS))
    assert slowest(search.as_flagged(technique, FULL, team).layers) == best


def test_a_saver_that_needs_no_host_memory_is_taken_if_the_host_has_none():
    cfg, wide = Config(cards=(11,), lora=16), replace(LORA, vocab=8 * VOCAB, frozen_embedding=8 * TABLE)
    team = devices.team_of_cards(cfg, wide, 2**38)
    just_short = int(0.99 * team.budgets[0].total * search.fullness(technique_for(cfg), team, 0, Load(wide, 1)))
    for host, moves in ((2**38, True), (0, False)):
        team.budgets[0] = replace(team.budgets[0], total=just_short, host=host)
        own = search.as_flagged(technique_for(cfg), wide, team).of_rank(0)
        assert own.fits and own.savers["embedding_on_host"] == moves == (not own.savers["loss_rows"])
