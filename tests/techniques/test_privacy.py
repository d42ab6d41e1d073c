"""DP-SGD against a loop over examples, and a ledger that cannot report too little."""

import json
import math
import re
from unittest import mock

import numpy as np
import pytest
import reference
import tiny
import torch
import transformers
from harness import Refused, checkpoints, column, metrics, summary, weights, words
from test_federated import wiretap
from worker import train

import config
import optim
from model import LanguageModel
from modeling.building import load
from modeling.derived import Derived
from planning.prepare import prepare
from planning.technique_choice import technique_for
from system import checksums, hardware
from techniques import ledger, per_example, privacy

pytestmark = pytest.mark.slow
BATCH, DOCUMENTS = 8, 40
TEXTS = [tiny.text(1 + number % 3, seed=number) for number in range(DOCUMENTS)]


def write(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


@pytest.fixture
def private(job, tmp_path):
    settings = f"--batch-size {BATCH} --val-fraction 0 --max-steps 3"
    return (*job, "--data", write(tmp_path / "documents.jsonl", TEXTS), settings)


def spent(out):
    return sum(steps for *_, steps in json.loads((out / "privacy.json").read_text())["history"])


def test_epsilon_is_the_one_in_opacuss_own_tests():
    assert ledger.epsilon(((1.5, 0.04, 2249),), 1e-5) == pytest.approx(6.777, abs=5e-4)


def observed(ranks, flags, folder, noise=True, poison=None):
    """Each step's documents on this rank. Rank 0 also leaves the weights and the gradient that the optimizer got."""
    drawn, seen, real_load, forward = [], [], privacy.OnePerLine.load, LanguageModel.forward

    def loading(loader, rows, share):
        drawn.append(share.rows)
        return real_load(loader, rows, share)

    def clip(cfg, model):
        trained = {name[3:]: p for name, p in model.named_parameters() if p.requires_grad}
        seen.append(
            [{name: p.detach().clone() for name, p in trained.items()}, {n: p.grad.clone() for n, p in trained.items()}]
        )
        return optim.clip_gradients(cfg, model)

    def poisoned(model, micro, *args):
        return forward(model, micro, *args) * (math.nan if micro.inputs[0, :4].tolist() == poison else 1)

    real = privacy.secret_generator
    silent = mock.Mock(standard_normal=lambda count, dtype: np.zeros(count, dtype))
    with (
        mock.patch.object(privacy.OnePerLine, "load", loading),
        mock.patch.object(LanguageModel, "forward", poisoned),
        mock.patch.object(privacy, "secret_generator", lambda seed=None: real(seed) if seed or noise else silent),
        mock.patch.object(
            per_example.Clipper, "hooked", autospec=True, side_effect=per_example.Clipper.hooked
        ) as hooked,
    ):
        train(ranks, flags, clip=clip)
    if ranks.rank == 0:
        torch.save(seen, f"{folder}/seen.pt")
    return drawn, hooked.call_count


def observe(pool, flags, tmp_path, **options):
    results = pool.call(observed, words(*flags, "--out", tmp_path / "out"), tmp_path, *options.values())
    draws = [sum(parts, []) for parts in zip(*(drawn for drawn, _ in results), strict=True)]
    return draws, torch.load(tmp_path / "seen.pt"), results[0][1]


def as_row(tokenizer, text):
    ids = [tokenizer.eos_token_id, *tokenizer.encode(text), tokenizer.eos_token_id][:17]
    return ids[:-1], ids[1:]


def clipped_mean(lm, state, rows, clip=1.0):
    """Of the expected batch, and how many examples were clipped."""
    lm.load_state_dict(state, strict=False)
    params = {name: p for name, p in lm.named_parameters() if name in state}
    total, clipped = {name: torch.zeros_like(p) for name, p in params.items()}, 0
    for row in rows:
        grads = torch.autograd.grad(reference.mean_loss(lm, [row]), list(params.values()))
        norm = math.sqrt(sum(grad.square().sum() for grad in grads))
        clipped += norm > clip
        for name, grad in zip(params, grads, strict=True):
            total[name] += grad * min(1, clip / norm) / BATCH
    return total, clipped


def usual_norm(flags):
    cfg = config.parse(flags)
    lm = load(
        cfg, transformers.AutoConfig.from_pretrained(cfg.model), torch.device("cpu"), torch.float32, Derived()
    ).eval()
    params, rows = [p for p in lm.parameters() if p.requires_grad], [as_row(tiny.tokenizer(), t) for t in TEXTS[:9]]
    grads = [torch.autograd.grad(reference.mean_loss(lm, [row]), params) for row in rows]
    return float(np.median([torch.nn.utils.get_total_norm(each) for each in grads]))


@pytest.mark.parametrize(
    ("size", "family", "extra"),
    [
        (1, "gpt2", ""),
        (2, "gpt2", "--micro-batch-size 3"),
        (1, "gpt2", "--lora 4 --micro-batch-size 3"),
        (2, "llama", "--lora 4 --micro-batch-size 3"),
        (2, "llama", "--lora 4 --activation-checkpointing"),
    ],
)
@pytest.mark.long(but_every=3)
def test_clipped_sums_match_a_loop_over_examples(pool, private, model, tmp_path, size, family, extra):
    clip = usual_norm(words(*private, "--model", model(family), extra))  # so that some are clipped and some not
    flags = (*private, "--model", model(family), "--noise-multiplier 1 --max-steps 6 --per-example-clip", clip, extra)
    draws, seen, hooked = observe(pool(size), flags, tmp_path, noise=False)
    tokenizer, lm = transformers.AutoTokenizer.from_pretrained(model(family)), reference.load(model(family))
    if "lora" in extra:
        lm = pytest.importorskip("peft").PeftModel.from_pretrained(lm, tmp_path / "out/adapter", is_trainable=True)
    assert (hooked > 1) == ("lora 4 --micro" in extra)  # once to check them, then for every micro-batch
    assert f"truncated  {sum(len(tokenizer.encode(text)) >= 16 for text in TEXTS)} documents" in pool(size).output
    clipped = 0
    for draw, (state, gradient) in zip(draws, seen, strict=True):
        expected, count = clipped_mean(lm, state, [as_row(tokenizer, TEXTS[number]) for number in draw], clip)
        torch.testing.assert_close(gradient, expected, rtol=1e-4, atol=2e-6)
        clipped += count
        assert len(set(draw)) == len(draw)
    assert 0 < clipped < sum(map(len, draws))


def test_a_non_finite_example_counts_as_zero(pool, private, model, tmp_path):
    tokenizer, lm = transformers.AutoTokenizer.from_pretrained(model("gpt2")), reference.load(model("gpt2"))
    rows = [as_row(tokenizer, text) for text in TEXTS]
    bad = rows[0][0][:4]
    flags = (*private, "--noise-multiplier 1 --batch-size 39")
    draws, seen, _ = observe(pool(1), flags, tmp_path, noise=False, poison=bad)
    assert any(0 in draw for draw in draws) and not column(tmp_path / "out", "skipped")
    for draw, (state, gradient) in zip(draws, seen, strict=True):
        expected, _ = clipped_mean(lm, state, [rows[number] for number in draw if rows[number][0][:4] != bad])
        torch.testing.assert_close(
            gradient, {name: BATCH / 39 * g for name, g in expected.items()}, rtol=1e-4, atol=2e-6
        )


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.long(but_every=2)
def test_the_noise_has_the_stated_deviation_and_an_empty_draw_is_a_step(pool, private, tmp_path, size):
    draws, seen, _ = observe(
        pool(size), (*private, "--noise-multiplier 1.5 --per-example-clip 2 --batch-size 1 --max-steps 60"), tmp_path
    )
    empty = [
        torch.cat([g.flatten() for g in grads.values()])
        for draw, (_, grads) in zip(draws, seen, strict=True)
        if not draw
    ]
    assert len(empty) > 3 and column(tmp_path / "out", "step") == list(range(1, 61)) and spent(tmp_path / "out") == 60
    noise = torch.stack(empty) / (1.5 * 2)
    for part in noise.tensor_split(3, 1):  # with three ranks, each drew one of these
        assert part.std() == pytest.approx(1, rel=0.02) and abs(part.mean()) < 0.03
    assert (torch.corrcoef(noise) - torch.eye(len(noise))).abs().max() < 0.04
    assert (torch.corrcoef(noise[0, : noise.shape[1] // 3 * 3].view(3, -1)) - torch.eye(3)).abs().max() < 0.06
    assert [row["loss"] is None for row in metrics(tmp_path / "out")] == [not draw for draw in draws]


@pytest.mark.long
def test_sampling_is_poisson_and_owes_nothing_to_the_seed(pool, private, tmp_path):
    flags = (*private, "--noise-multiplier 1 --max-steps 150 --lora 1 --overwrite")
    draws, seen, _ = observe(pool(2), flags, tmp_path)
    sizes, rate = np.array([len(draw) for draw in draws]), BATCH / DOCUMENTS
    assert sizes.mean() == pytest.approx(BATCH, abs=1.1) and 0.45 < sizes.var() / (BATCH * (1 - rate)) < 1.8
    assert all(7 < count < 58 for count in np.bincount(sum(draws, []), minlength=DOCUMENTS))
    again, _, _ = observe(pool(2), (*flags, "--max-steps 3"), tmp_path)
    assert again != draws[:3]


def test_randomness_has_256_bits_from_the_system():
    with mock.patch("secrets.token_bytes", side_effect=[bytes(32), bytes(31) + b"\1"]) as system:
        assert privacy.secret_generator().random() != privacy.secret_generator().random()
    system.assert_called_with(32)


def held_out(ranks, flags):
    cfg = config.parse([*flags, "--dry-run"])
    job = prepare(cfg, ranks, None, technique_for(cfg))
    return [job.val[number][0].tolist() for number in range(len(job.val))]


def test_one_document_more_moves_no_other_into_validation(pool, private, tmp_path):
    def validation(texts):
        flags = words(*private, "--data", write(tmp_path / "some.jsonl", texts), "--epsilon 8 --val-fraction 0.3")
        return set(map(tuple, pool(1).call(held_out, flags)[0]))

    first, second = validation(TEXTS[:20]), validation(TEXTS[20:])
    assert first and second and validation(TEXTS[::-1]) == first | second


def crashes(ranks, flags, step):
    def after_step(outcome):
        if outcome.step == step:
            raise MemoryError
        return outcome

    train(ranks, flags, after_step=after_step)


@pytest.mark.long
def test_no_crash_resume_or_longer_run_passes_epsilon(pool, private, tmp_path):
    out, flags = tmp_path / "out", (*private, "--epsilon 2 --max-steps 10 --save-every 4")
    with pytest.raises(Refused):
        pool(1).call(crashes, words(*flags, "--out", out), 6)
    assert checkpoints(out) == [4] and spent(out) == 6
    pool(2).train(out, *flags, "--stop-after 7")
    assert "changed    the noise multiplier" in pool(2).output
    pool(1).train(out, *flags)
    assert "noise multiplier from" not in pool(1).output
    (first, _, lost), (second, rate, redone) = json.loads((out / "privacy.json").read_text())["history"]
    assert (lost, redone, rate) == (6, 6, BATCH / DOCUMENTS) and second > first
    accountant = pytest.importorskip("opacus.accountants").PRVAccountant()
    accountant.history = [(first, rate, 6), (second, rate, 6)]
    assert 1.98 < summary(out)["epsilon"] == accountant.get_epsilon(1e-5) <= 2
    assert [summary(out)[key] for key in ("delta", "noise_multiplier", "sample_rate")] == [1e-5, second, rate]

    with pytest.raises(Refused, match="has spent epsilon .* raise --epsilon"):
        pool(1).train(out, *flags, "--max-steps 20")
    pool(1).train(out, *flags, "--max-steps 20 --epsilon 3")
    assert spent(out) == 22 and 2.9 < summary(out)["epsilon"] <= 3


def test_a_missing_old_or_damaged_ledger_is_refused(pool, private, tmp_path):
    out, flags = tmp_path / "out", (*private, "--noise-multiplier 1")
    old = (pool(1).train(out, *flags, "--stop-after 1") / "privacy.json").read_text()
    pool(1).train(out, *flags, "--stop-after 2")
    for content, message in [
        (old, "older than"),
        (old[:20], "damaged"),
        (json.dumps(checksums.sealed({"format": 3})), "format 3"),
        (None, "missing"),
    ]:
        (out / "privacy.json").write_text(content) if content else (out / "privacy.json").unlink()
        with pytest.raises(Refused, match=message):
            pool(1).train(out, *flags)
    with pytest.raises(Refused, match=r"privacy \(on, now off\)"):
        pool(1).train(out, *private)


def test_a_stored_ledger_of_format_1_still_opens(tmp_path):
    (tmp_path / "privacy.json").write_text(
        '{"format": 1, "history": [[1.5, 0.04, 2249]], "data": "d", "documents": 250}'
    )
    cfg = config.parse(words("--data x --noise-multiplier 1.5 --batch-size 10 --max-steps 2249 --out", tmp_path))
    assert ledger.Ledger(cfg, 250, "d", 2249, anew=False).facts()["epsilon"] == pytest.approx(6.777, abs=5e-4)


def test_overwrite_warns_that_budgets_add_up(pool, private, tmp_path):
    out, flags = tmp_path / "out", (*private, "--noise-multiplier 1")
    first = summary(pool(1).train(out, *flags))["epsilon"]
    facts = summary(pool(1).train(out, *flags, "--overwrite"))
    assert "budgets add up" in pool(1).output and facts["epsilon"] == first
    assert facts["epsilon_with_earlier_runs"] == ledger.epsilon(((1.0, 0.2, 3), (1.0, 0.2, 3)), 1e-5) > first
    pool(1).train(out, *private, "--overwrite")
    assert [path.name for path in sorted(out.glob("privacy*"))] == ["privacy-earlier-1.json", "privacy-earlier-2.json"]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ("--precision fp16", "voids privacy"),
        ("--dropout 0.1", "voids privacy"),
        (f"--batch-size {DOCUMENTS}", "more documents than --batch-size"),
        (f"--delta {1 / DOCUMENTS}", "leak whole"),
        ("--from-scratch --tokenizer bpe:300", "give it away"),
        ("--noise-multiplier 1", "give one"),
        ("--epsilon 0.001", "no amount of noise"),
        *((way, "one noised sum") for way in ("--shard model", "--pipeline 2", "--compress bf16", "--local-steps 2")),
    ],
)
def test_refusals(pool, private, tmp_path, wrong, message):
    with pytest.raises(Refused, match=message):
        pool(1).train(tmp_path / "out", *private, "--epsilon 8", wrong)


@pytest.mark.parametrize("record", [{"user": 7, "posts": [{"text": "a"}, {"text": "b"}]}, ["a", "b"]])
def test_a_record_is_never_split_into_several_protected_documents(pool, private, tmp_path, record):
    (tmp_path / "lists.jsonl").write_text(20 * (json.dumps(record) + "\n"))
    with pytest.raises(Refused, match="holds a list of texts"):
        pool(1).train(tmp_path / "out", *private, "--epsilon 8 --data", tmp_path / "lists.jsonl")


def test_an_earlier_runs_trained_tokenizer_is_refused(pool, private, tmp_path):
    earlier = pool(1).train(tmp_path / "earlier", *private, "--from-scratch --tokenizer char") / "model"
    with pytest.raises(Refused, match="was trained on a run's text"):
        pool(1).train(tmp_path / "out", *private, "--epsilon 8 --from-scratch --tokenizer", earlier)


def test_a_private_model_gets_no_second_budget_on_the_same_documents_uncounted(pool, private, tmp_path):
    flags = (*private, "--noise-multiplier 1 --max-steps 1")
    first = pool(1).train(tmp_path / "first", *flags)
    with pytest.raises(Refused, match="already spent a budget on these documents.*--resume"):
        pool(1).train(tmp_path / "second", *flags, "--model", first / "model")


def test_two_clients_may_not_spend_two_budgets_on_one_file(pool, private, tmp_path):
    with pytest.raises(Refused, match="each would spend its own budget"):
        pool(2).train(tmp_path / "out", *private, "--epsilon 8 --federated --local-steps 2")


def test_a_card_without_bf16_gets_fp32():
    assert hardware.pick_precision("auto", [{"type": "cuda", "bf16": False, "name": "old"}], private=True)[0] == "fp32"


@pytest.mark.long
def test_private_clients_keep_their_own_ledgers_and_send_only_noised_updates(pool, private, tmp_path):
    public = write(tmp_path / "public.jsonl", [tiny.text(2, seed=99 + number) for number in range(DOCUMENTS)])

    def run(name, longer):
        for client, count in enumerate((40, 20)):
            write(tmp_path / f"{client}.jsonl", [text * longer for text in TEXTS[:count]])
        flags = (*private, "--data", tmp_path / "{client}.jsonl", "--val-data", public)
        flags = [word for word in words(*flags) if word not in ("--val-fraction", "0")]
        settings = "--federated --local-steps 2 --epsilon 4 --seq-len 64 --memory-gb 9 --out"
        flags += words(settings, tmp_path / name)
        return pool(2).call(wiretap, [*flags, "--stop-after", "2"]) + pool(2).call(wiretap, flags)

    def numbers(told):
        """All but the memory in use, and the run's random id."""
        told = re.sub('"[0-9a-f]{8}"', '"id"', told)
        return [value for value in json.loads(told) if "runtime" not in str(value) and "'cpu', " not in str(value)[:9]]

    for (told, sent), (told_again, sent_again) in zip(run("out", 1), run("other", 2), strict=True):
        assert numbers(told) == numbers(told_again)  # other texts, and nothing differs but the updates
        assert [entry for entry in sent if entry[0] == "all_reduce"] == [e for e in sent_again if e[0] == "all_reduce"]
    assert "weighted by their documents: 40 + 20" in pool(2).output
    out = tmp_path / "out"
    stretches = [json.loads((folder / "privacy.json").read_text())["history"] for folder in (out, out / "client-1")]
    assert [history[0][1:] for history in stretches] == [[0.2, 3], [0.4, 3]]
    assert all(3.95 < ledger.epsilon((tuple(history[0]),), 1e-5) <= 4 for history in stretches)
    torch.testing.assert_close(weights(out), weights(out / "client-1"), rtol=0, atol=0)
    assert summary(out)["epsilon"] == max(summary(out)[f"epsilon_client_{number}"] for number in (0, 1)) > 3.95
    assert summary(out)["peak_memory_mb"][1] is None


@pytest.mark.long
def test_a_new_private_client_needs_no_ledger_and_an_old_one_does(pool, private, tmp_path):
    for client in (0, 1):
        write(tmp_path / f"{client}.jsonl", TEXTS[:40])
    out, flags = tmp_path / "out", "--federated --local-steps 1 --noise-multiplier 3 --data"
    for size, step in ((1, 1), (2, 2)):
        pool(size).train(out, *private, flags, tmp_path / "{client}.jsonl", "--stop-after", step)
    assert [spent(out), spent(out / "client-1")] == [2, 1]
    (out / "client-1" / "privacy.json").unlink()
    with pytest.raises(Refused, match="privacy.json is missing"):
        pool(2).train(out, *private, flags, tmp_path / "{client}.jsonl")
