"""From documents to rows: the cache, chat templates and packing."""

import random

import numpy as np
import pytest
import tiny
import transformers
from harness import Refused, lined_up
from tokenizers import Tokenizer, decoders, models, normalizers, processors, trainers
from torch.utils.data import DistributedSampler

import corpus
import data
from config import Config
from reading.fields import Chat
from reading.sources import find
from system.shares import Shares
from tokenizing import tokenizer, tokens
from tokenizing.chat import ChatEncoder
from tokenizing.rows import TextRows
from tokenizing.template import SIMPLE_TEMPLATE

TURNS = "{% for m in messages %}<|start|>{{ m.role }}\n{{ CONTENT }}<|end|>\n{% endfor %}"
CHATML = (TURNS + "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}").replace("CONTENT", "m.content")
FORGETFUL = CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")


def read(*paths):
    return corpus.Corpus(find([str(path) for path in paths])[0])


def written(path, text):
    path.write_text(text)
    return read(path)


def sentencepiece_like():
    """It puts a space in front of any text, and its tokens cross words."""
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Replace("▁", " ")
    backend.train_from_iterator(
        tiny.text(99).splitlines(True), trainers.BpeTrainer(vocab_size=150, special_tokens=["</s>"])
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@pytest.mark.parametrize("make", [tiny.tokenizer, sentencepiece_like])
@pytest.mark.parametrize("spaces", [" ", "", "  \n\n   "])
def test_a_long_text_in_pieces_gives_the_tokens_of_the_whole(tmp_path, monkeypatch, make, spaces):
    monkeypatch.setattr(tokens, "PIECE", 1500)
    text, coder = tiny.text(900).replace(" ", spaces).replace("\n", "\n" * bool(spaces)), make()
    (tmp_path / "b.txt").write_text("the end")
    (tmp_path / "a.txt").write_text(text)
    found = tokens.load_tokens(read(tmp_path), coder, 8)
    assert found.ids.tolist() == [*coder.encode(text), coder.eos_token_id, *coder.encode("the end"), coder.eos_token_id]


def test_the_cache_is_keyed_on_content_and_tokenizer_and_repairs_itself(tmp_path, monkeypatch):
    monkeypatch.setenv("HOMETRAIN_CACHE", str(tmp_path / "cache"))
    coder = tiny.tokenizer()

    def entries(name, text, using=coder):
        found = tokens.load_tokens(written(tmp_path / name, text), using, 8)
        assert found.ids.tolist() == [*using.encode(text), using.eos_token_id] and isinstance(found.ids.base, np.memmap)
        return list(tmp_path.glob("cache/*/ids.bin"))

    (first,) = entries("a.txt", "the cat")
    made = first.stat().st_mtime_ns
    assert entries("moved.txt", "the cat") == [first] and first.stat().st_mtime_ns == made
    assert len(entries("a.txt", "the dog")) == 2 and len(entries("a.txt", "the dog", sentencepiece_like())) == 3
    first.write_bytes(b"")
    assert len(entries("a.txt", "the cat")) == 3


def test_ids_above_65535_survive(tmp_path):
    backend = Tokenizer(models.BPE({"</s>": 0} | {chr(0x20000 + i): i for i in range(1, 70_000)}, []))
    coder = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    found = tokens.load_tokens(written(tmp_path / "a.txt", chr(0x20000 + 69_999) + chr(0x20000 + 65_536)), coder, 8)
    assert data.collate([[TextRows(found.ids, 8)[0]]]).targets.tolist() == [65_536, 0]


def test_a_tokenizer_that_loses_text_is_noticed(tmp_path):
    source = written(tmp_path / "a.txt", "the cat 猫 sees")
    assert "round_trip" not in tokens.load_tokens(source, tiny.tokenizer(), 8).info
    assert "猫" in tokens.load_tokens(source, sentencepiece_like(), 8).info["round_trip"][0]


@pytest.mark.parametrize("kind", ["char", "bpe:300"])
def test_a_trained_tokenizer_keeps_every_character(tmp_path, kind):
    text = "吾輩は猫である 。\n\n\t名前は  まだ無い😀 , ok .\n" * 9 + tiny.text(20)
    coder = tokenizer.from_json(tokenizer.train_tokenizer(kind, [written(tmp_path / "a.txt", text)]))
    assert coder.decode(coder.encode(text)) == text
    assert len(coder) == (len(set(text)) + 2 if kind == "char" else 300)


def encoded(template, messages, seq_len=200, tools=None, coder=None):
    coder = coder or tiny.tokenizer()
    coder.chat_template = template
    turns = [turn if isinstance(turn, dict) else {"role": turn[0], "content": turn[1]} for turn in messages]
    ids, is_target, cut = ChatEncoder(coder, seq_len).encode(Chat(turns, tools))
    return coder.decode(ids[is_target].tolist()), coder.decode(ids.tolist()), cut


TALK = [
    ("system", "be a cat"),
    ("user", "the dog"),
    ("assistant", "the dog"),
    ("user", "why"),
    ("assistant", "  so 猫"),
]


def test_only_the_assistants_tokens_and_its_end_of_turn_are_targets():
    assert encoded(CHATML, TALK)[0] == "the dog<|end|>  so 猫<|end|>"
    assert encoded(SIMPLE_TEMPLATE, TALK)[0] == "the dog<|endoftext|>  so 猫<|endoftext|>"
    assert encoded(CHATML.replace("m.content", "m.content | trim"), TALK)[0] == "the dog<|end|>so 猫<|end|>"
    assert (
        encoded(CHATML, [TALK[1], {"role": "assistant", "content": "no", "weight": 0}, *TALK[3:]])[0]
        == "  so 猫<|end|>"
    )


def test_a_template_that_rewrites_earlier_turns():
    talk = [("user", "a"), ("assistant", "<think>hm</think>one"), ("user", "b"), ("assistant", "<think>ah</think>two")]
    assert encoded(FORGETFUL, talk)[0] == "one<|end|><think>ah</think>two<|end|>"


def test_there_is_one_bos():
    coder = tiny.tokenizer()
    coder.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<|start|> $A", special_tokens=[("<|start|>", 1)]
    )
    assert encoded(CHATML, TALK[1:3], coder=coder)[1].startswith("<|start|>user")


@pytest.mark.parametrize("own", [False, True])
def test_tool_calls_are_targets_and_their_results_are_not(own):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}
    template = (
        CHATML.replace("m.content", "m.tool_calls[0].function | tojson if m.tool_calls else m.content")
        if own
        else CHATML
    )
    targets, whole, _ = encoded(
        template, [TALK[1], call, ("tool", "42"), ("assistant", "done")], 400, [{"name": "add"}]
    )
    assert targets == '{"name": "add", "arguments": {"a": 1}}<|end|>done<|end|>'
    assert "42" in whole and "Tools: " in whole


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("share_lines", [True, False])
def test_packing_keeps_every_row_and_wastes_under_a_tenth(seed, share_lines):
    rng = random.Random(seed)
    lengths = sorted((min(512, 1 + int(rng.expovariate(1 / 150))) for _ in range(rng.randint(1, 40))), reverse=True)
    rows = [(np.full(n + 1, i), np.ones(n, bool)) for i, n in enumerate(lengths)]
    micros = [data.collate(lines) for lines in lined_up(rows, 512 * share_lines)]
    assert np.bincount(np.concatenate([micro.targets for micro in micros])).tolist() == lengths
    assert sum(micro.inputs.numel() for micro in micros) < sum(lengths) / 0.9
    assert max(micro.inputs.shape[1] for micro in micros) <= 512


def test_the_sampler_seeks_and_its_steps_do_not_depend_on_the_ranks():
    rows, cfg = TextRows(np.arange(93), 4), Config(batch_size=5, max_steps=12, seed=3)

    def steps(setting, size, done=0):
        samplers = [data.StepSampler(rows, cfg, Shares(setting, size, 5), rank, done) for rank in range(size)]
        assert isinstance(samplers[0], DistributedSampler)
        return [sorted(row for share in shares for row in share.rows) for shares in zip(*samplers, strict=True)]

    alone = steps("equal", 1)
    assert alone == steps("equal", 7) == steps("3,1", 2) and alone[7:] == steps("equal", 2, done=7)
    assert sorted(sum(alone[:5], [])) == sorted(sum(alone[5:10], [])) == list(range(23)) and alone[:5] != alone[5:10]


@pytest.mark.long
def test_lora_refuses_a_tokenizer_with_other_numbers(pool, job, tmp_path):
    tiny.byte_tokenizer().save_pretrained(tmp_path / "bytes")
    flags = (*job, "--dry-run --tokenizer", tmp_path / "bytes")
    with pytest.raises(Refused, match="numbers its tokens differently .* LoRA cannot learn them"):
        pool(1).train(tmp_path / "out", *flags, "--lora 2")
    pool(1).train(tmp_path / "out", *flags)
    assert "must learn them all anew" in pool(1).output
