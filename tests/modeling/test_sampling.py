"""The sampler against transformers' generate, which answers each prompt alone."""

import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import reference
import tiny
import torch
import transformers
from test_simulated_card import cards  # noqa: F401
from torch import nn

from modeling import attention, kv_cache, sampling
from modeling.cuda_graphs import FixedPass
from modeling.drawing import Drawing
from modeling.merged import merged
from modeling.sampling import Request, Sampler

CPU, ENDS = torch.device("cpu"), set(range(0, 333, 9))  # so that replies end at any length
OTHERS = {
    "mistral": tiny.LLAMA | {"sliding_window": 8},
    "opt": tiny.SIZE | {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.3},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4, "initializer_range": 0.5},
    "rwkv": {"hidden_size": 32, "num_hidden_layers": 2},  # it makes a cache of its own
    "openai-gpt": {"n_embd": 32, "n_layer": 2, "n_head": 4},  # it has none
    # It takes no positions, and would count the padding.
    "trocr": {"d_model": 32, "decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 64, "init_std": 0.3},
}
FAMILIES = {name: each for name, each in (tiny.FAMILIES | tiny.HYBRIDS | OTHERS).items() if name != "bert"}


def made(family, **changes):
    torch.manual_seed(0)
    common = {"vocab_size": 333, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(family, **common | FAMILIES.get(family, {}) | changes)
    eager = {"attn_implementation": "eager"} if family == "gemma2" else {}  # SDPA has no soft cap
    return transformers.AutoModelForCausalLM.from_config(config, **eager).eval()


def mixed_requests(count=14, seed=0, longest=24):
    """Most begin with one of two system prompts, two are the same, and one is the start of another."""
    rng = random.Random(seed)

    def some(length):
        return [rng.randrange(1, 333) for _ in range(length)]

    starts = [some(30), some(25), []]
    prompts = [rng.choices(starts, [3, 3, 1])[0] + some(rng.randint(1, longest)) for _ in range(count - 3)]
    prompts += [prompts[0], starts[0], some(1)]
    return [Request(ids, rng.randint(1, 12), (seed, number)) for number, ids in enumerate(prompts)]


def alone(lm, request, ends=ENDS, **options):
    ids = torch.tensor([request.ids])
    options |= {"max_new_tokens": request.limit, "eos_token_id": list(ends), "do_sample": False, "pad_token_id": 0}
    return lm.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0, ids.shape[1] :].tolist()


class Counting(Sampler):
    def __init__(self, lm):
        super().__init__(lm, CPU)
        self.shapes = []

    def forward(self, tokens, *rest):
        self.shapes.append(tuple(tokens.shape))
        return super().forward(tokens, *rest)

    def passes(self, requests, *more):
        """The shapes of the passes, without those by which it gets to know the model."""
        self.generate([Request([1], 1)] * 2, ENDS)
        self.shapes.clear()
        self.replies = self.generate(requests, ENDS, *more)
        return self.shapes


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_replies_are_those_of_generate(family, monkeypatch):
    monkeypatch.setattr(sampling, "MOST_ROWS_ON_A_CPU", 5)  # so that rows join a batch that is under way
    monkeypatch.setattr(kv_cache, "SPARE", 3)
    lm, requests = made(family), mixed_requests()
    expected, sampler = [alone(lm, request) for request in requests], Counting(lm)
    shapes = sampler.passes(requests)
    assert sampler.replies == expected and len({tuple(reply) for reply in expected}) > 6
    assert max(rows for rows, _ in shapes) == (1 if family in ("rwkv", "openai-gpt", "trocr") else 5)
    plain = sum(len(request.ids) + len(reply) - 1 for request, reply in zip(requests, expected, strict=True))
    assert (sum(rows * width for rows, width in shapes) <= plain) == (family != "openai-gpt")


def on_a_card(ranks, family, changes):
    """The requests whose replies differ from generate's on a CPU, and whether a CUDA graph wrote any token."""
    lm, requests = made(family, **changes), [replace(each, limit=3 * each.limit) for each in mixed_requests(10)]
    ends = set(range(0, 333, 40))
    expected = [alone(lm, request, ends, use_cache=False) for request in requests]
    attention.use_in(lm)
    with (
        mock.patch.object(sampling, "MOST_ROWS", 5),  # so that rows join a batch that is under way
        mock.patch.object(kv_cache, "SPARE", 10),
        mock.patch.object(FixedPass, "capture", autospec=True, side_effect=FixedPass.capture) as capture,
    ):
        replies = Sampler(lm.to(ranks.device), ranks.device).generate(requests, ends)
    return [n for n, reply in enumerate(replies) if reply != expected[n]], capture.called


GROWING_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}  # it reads positions
LONG_ROPE = tiny.LLAMA | {"original_max_position_embeddings": 40}
LONG_ROPE["rope_parameters"] = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
ON_A_CARD = [
    *((family, {}, True) for family in ("llama", "gpt2", "qwen3", "gpt_neox", "granite", "cohere", "phi")),
    *((family, {}, False) for family in ("gemma2", "bloom", "qwen3_5_text", "lfm2")),
    ("llama", GROWING_ROPE, False),
    ("phi3", LONG_ROPE, False),
]


@pytest.mark.parametrize(("family", "changes", "is_captured"), ON_A_CARD)
@pytest.mark.long(but_every=12)
def test_a_cuda_graph_writes_the_same_replies(cards, family, changes, is_captured):  # noqa: F811
    assert cards(1).call(on_a_card, family, changes) == [[[], is_captured]]


@pytest.mark.parametrize("family", tiny.TOWERS)
@pytest.mark.long(but_every=4)
def test_a_model_with_a_tower(family, tmp_path):
    lm = transformers.AutoModelForImageTextToText.from_pretrained(tiny.save_with_tower(family, tmp_path))
    requests = mixed_requests()
    assert Sampler(lm, CPU).generate(requests, ENDS) == [alone(lm, request) for request in requests]


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5_text"])
def test_a_prefix_and_a_repeated_prompt_are_computed_once_and_a_finished_row_no_more(family):
    rng, sampler = random.Random(1), Counting(made(family))
    system, own = rng.sample(range(1, 333), 40), [[first, *rng.sample(range(333), first)] for first in (2, 5, 9)]
    requests = [Request(system + ids, 12, (0, row, copy)) for row, ids in enumerate(own) for copy in range(8)]
    computed = sum(rows * width for rows, width in sampler.passes(requests, Drawing(1.0)))
    assert computed == len(system) + sum(map(len, own)) + sum(len(reply) - 1 for reply in sampler.replies)
    assert len({tuple(reply) for reply in sampler.replies}) > 20 and len(set(map(len, sampler.replies))) > 3


def test_many_lengths_take_few_passes_and_the_batch_is_sized_by_the_memory(monkeypatch):
    sampler, requests = Counting(made("llama")), mixed_requests(120, longest=70)
    shapes, replies = sampler.passes(requests), sampler.replies
    assert replies[:20] == [alone(sampler.lm, request) for request in requests[:20]]
    assert sum(width > 1 for _, width in shapes) < len({len(request.ids) for request in requests}) / 1.5
    longest = max(len(request.ids) + request.limit for request in requests)
    one_row = (longest + kv_cache.SPARE) * 2 * 2 * 2 * 8 * 4  # keys and values, layers, heads, their size, bytes
    sampler.tokens_at_once = longest
    for rows in (0, 6, 30):
        monkeypatch.setattr(sampler, "spare_memory", lambda rows=rows: 2 * rows * one_row)
        assert max(1, rows * 3 // 4) <= max(count for count, _ in sampler.passes(requests)) <= max(1, 2 * rows)
        assert sampler.replies == replies


def test_longrope_goes_by_each_rows_own_length():
    lm = made("phi3", **LONG_ROPE)
    requests = [replace(request, limit=12) for request in mixed_requests()]
    assert any(len(request.ids) < 38 < len(request.ids) + 6 for request in requests)
    expected = [alone(lm, request, {0}, use_cache=False) for request in requests]
    assert Sampler(lm, CPU).generate(requests, {0}) == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_adapter_that_is_smaller_than_a_step_of_16_bits_survives_merging(dtype):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    lm = peft.inject_adapter_in_model(
        peft.LoraConfig(r=1, lora_alpha=1, target_modules="0"), nn.Sequential(nn.Linear(512, 512, False))
    )
    lm[0].base_layer.weight.data = torch.empty(512, 512).uniform_(1, 1.9).to(dtype)
    for change in (0, torch.finfo(dtype).eps / 10):
        lm[0].lora_A["default"].weight.data.fill_(1), lm[0].lora_B["default"].weight.data.fill_(change)
        with torch.no_grad(), merged(lm, 2**30) as taken:
            moved = lm(torch.eye(512)).T.float() - lm[0].base_layer.weight.float()
        assert taken == 2 * 512 * 512 and float(moved.mean()) == pytest.approx(change, rel=0.05, abs=0)


def test_draws_depend_on_the_key_and_not_on_the_batch():
    sampler, requests, warm = Sampler(made("llama"), CPU), mixed_requests(60, longest=60), Drawing(1.0)
    together = sampler.generate(requests, ENDS, warm)
    assert together[:15] == [sampler.generate([request], ENDS, warm)[0] for request in requests[:15]]
    assert together[::-2] == sampler.generate(requests[::-2], ENDS, warm)
    other = sampler.generate([replace(request, key=(*request.key, 0)) for request in requests], ENDS, warm)
    assert sum(a == b for a, b in zip(together, other, strict=True)) < 10


@pytest.mark.parametrize("cuts", [{}, {"top_k": 6}, {"top_p": 0.8}, {"top_k": 8, "top_p": 0.9, "min_p": 0.3}])
def test_draws_follow_the_distribution_that_transformers_samples(cuts):
    logits, count = torch.randn(1, 23, generator=torch.Generator().manual_seed(0)), 4000
    warpers = {"top_k": "TopKLogitsWarper", "top_p": "TopPLogitsWarper", "min_p": "MinPLogitsWarper"}
    theirs = logits / 0.7
    for name, value in cuts.items():
        theirs = getattr(transformers, warpers[name])(value)(None, theirs)
    drawn = Drawing(0.7, **cuts).choose(None, logits.expand(count, -1), [(7, n // 50, n % 50) for n in range(count)])
    p, found = theirs.softmax(1)[0].numpy(), np.bincount(drawn, minlength=23)
    assert (abs(found - count * p) <= 4 * np.sqrt(count * p * (1 - p))).all()


def test_a_models_own_generation_config_is_followed_in_a_chat():
    lm, requests = made("llama"), mixed_requests()
    plain = Sampler(lm, CPU).generate(requests, ENDS)
    for options in ({"repetition_penalty": 3.0}, {"no_repeat_ngram_size": 1}, {"suppress_tokens": plain[1][:1]}):
        chatting = Drawing.for_chatting(transformers.GenerationConfig(**options), 0)
        replies = Sampler(lm, CPU).generate(requests, ENDS, chatting)
        assert plain != replies == [alone(lm, request, **options) for request in requests]


@pytest.mark.parametrize(("family", "four_bits"), [("llama", False), ("gpt2", False), ("llama", True), ("gpt2", True)])
def test_adapters_are_merged_into_copies_and_the_weights_stay_as_they_were(model, family, four_bits, monkeypatch):
    pytest.importorskip("peft")
    from test_four_bits import rounded

    from config import ModelSpec
    from modeling import architecture, building, fused_lora, lora
    from modeling.derived import Derived

    spec = ModelSpec(model=str(model(family)), lora=4, quantize="4bit" if four_bits else None)
    lm = building.load(spec, architecture.load_config(spec), CPU, torch.float32, Derived()).eval()
    theirs = lora.add((rounded if four_bits else reference.load)(model(family)), 4, 0.0).eval()
    for name, p in lm.named_parameters():
        if p.requires_grad:
            theirs.get_parameter(name).data.copy_(p.data.normal_(0, 0.2))
    fused_lora.use_in(lm)
    before = {name: p.clone() for name, p in lm.named_parameters()}
    forwards, calls, product = [vars(module).get("forward") for module in lm.modules()], [], fused_lora._scaled_product
    monkeypatch.setattr(fused_lora, "_scaled_product", lambda *args: calls.append(1) or product(*args))
    sampler, requests = Sampler(lm, CPU), mixed_requests()
    expected = [alone(theirs, request) for request in requests]
    assert sampler.generate(requests, ENDS) == expected and not calls
    monkeypatch.setattr(sampler, "spare_memory", lambda: 120_000)  # for the copies of a few layers
    assert sampler.generate(requests, ENDS) == expected and calls
    torch.testing.assert_close(dict(lm.named_parameters()), before, rtol=0, atol=0)
    assert forwards == [vars(module).get("forward") for module in lm.modules()]
