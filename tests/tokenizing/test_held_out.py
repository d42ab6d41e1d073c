"""Validation is spread over the documents, and none of it is trained on. The checks compare strings, and no hashes."""

import json
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import tiny

import corpus
from errors import UserError
from planning import mixing
from reading.sources import find
from tokenizing import held_out, passages, tokens
from tokenizing.rows import all_rows, split_rows, texts_of
from tokenizing.rules_3 import ThirdCorpus

CODER = tiny.byte_tokenizer()


def prose(size, seed):
    rng = random.Random(str(seed))
    return " ".join("".join(rng.choices("abcdefghijklmnop", k=rng.randint(2, 8))) for _ in range(size))[:size]


def edited(text):
    return "".join("X" if at % 90 == 45 else letter for at, letter in enumerate(text))


def load(folder, *sources, seq_len=64, kind=corpus.Corpus, pairs=False):
    """Each source is a list of texts or of records."""
    paths = [folder / f"{len(list(folder.iterdir()))}-{number}.jsonl" for number in range(len(sources))]
    for path, source in zip(paths, sources, strict=True):
        path.write_text("".join(json.dumps({"text": x} if isinstance(x, str) else x) + "\n" for x in source))
    names = list(map(str, paths))
    return mixing.load_tokens(kind(find(names)[0], mixes=True, preferences=pairs), names, CODER, seq_len)


def learnt(rows):
    """The targets, with a line break wherever a token is none."""
    every = (text for number in range(len(rows)) for text in texts_of(rows, number))
    return "".join(CODER.decode(np.where(wanted, ids[1:], CODER.encode("\n")[0]).tolist()) for ids, wanted in every)


def shared(train, val, length=50):
    train = learnt(train)
    lines = learnt(val).replace("<|eos|>", "\n").split("\n")
    return [part for line in lines for at in range(len(line) - length + 1) if (part := line[at : at + length]) in train]


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


NOTES = [f"Day {day}. {prose(1500, day)}" for day in range(25)]


@pytest.mark.parametrize("size", [60, 400, 1500])
def test_it_is_spread_and_every_note_is_learnt(tmp_path, size):
    notes = [note[:size] for note in NOTES]
    train, val = split_rows(load(tmp_path, notes), None, 64)
    trained, held = learnt(train), learnt(val)
    giving = [day for day, note in enumerate(notes) if any(note[at : at + 12] in held for at in range(size - 12))]
    assert len(giving) >= 4 and giving[0] < 5 and giving[-1] > 19
    assert 0.04 < val.targets.sum() / (25 * size) < 0.06
    for note in notes:
        assert sum(note[at : at + 6] in trained for at in range(0, size, 6)) > size / 6 / 2
    assert sum(f"{note[-6:]}<|eos|>" in trained for note in notes) >= 23  # so it learns to end


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("seq_len", [2, 7, 64])
def test_no_token_is_a_target_twice_and_none_follows_a_seam(tmp_path, adds_bos, seq_len):
    letters = iter(map(chr, range(0x4E00, 0x9000)))
    stream = [i for size in (300, 3, 90, 41, 500) * 3 for i in (*[1] * adds_bos, *map(ord, take(letters, size)), 0)]
    info = {"version": 4, "passage": 8, "opening": [1] * adds_bos}
    sides = split_rows(tokens.Tokens(np.array(stream, "<u2"), np.empty(0), np.empty(0), info), None, seq_len, 0.2)
    steps = Counter()
    for rows in sides:
        every = [rows[number] for number in range(len(rows))]
        assert [wanted.sum() for _, wanted in every] == rows.targets.tolist()
        assert max(len(wanted) for _, wanted in every) <= seq_len
        steps.update(step for ids, wanted in every for step in zip(ids[:-1][wanted], ids[1:][wanted], strict=True))
    assert steps <= Counter(zip(stream, stream[1:], strict=False))
    assert steps.total() >= len(stream) - stream.count(1) - 1 - 2 * 15  # each piece has two seams


def take(letters, count):
    return [next(letters) for _ in range(count)]


def test_one_document_gives_its_end_and_at_most_32768_tokens(tmp_path):
    ids = np.append(np.random.RandomState(0).randint(1, 999, 10**6), 0).astype("<u2")
    train, val = split_rows(tokens.Tokens(ids, np.empty(0), np.empty(0), {"version": 4, "passage": 8}), None, 64)
    assert np.array_equal(val.stream, ids[-32_768:]) and np.array_equal(train.stream, ids[:-32_768])


REPEATS = {
    "copies": NOTES + NOTES[::3],
    "a copy of each": NOTES + NOTES,
    "edited copies": NOTES + list(map(edited, NOTES[::2])),
    "a passage in two": NOTES + [prose(300, -day) + note[500:1400] for day, note in enumerate(NOTES[:12], 1)],
    "a signature": [f"{note} {prose(400, 99)}" for note in NOTES],
    "a book twice": ["".join(NOTES) * 2],
}


@pytest.mark.parametrize("fraction", [None, 0.15])
@pytest.mark.parametrize("name", REPEATS)
def test_nothing_held_out_is_trained_on(tmp_path, name, fraction):
    found = load(tmp_path, REPEATS[name])
    train, val = split_rows(found, None, 64, fraction)
    assert shared(train, val) == [] and val.targets.sum() > 0.35 * (fraction or 0.05) * len(found.ids)
    assert train.targets.sum() > (1 - 3.5 * (fraction or 0.05)) * len(found.ids)
    if name == "a signature":
        assert learnt(train).count(prose(400, 99)[1:]) == 25


def test_the_same_holds_for_a_sample_of_the_passages_and_from_the_cache(tmp_path, monkeypatch):
    found = load(tmp_path, REPEATS["copies"] * 1 + [prose(140_000, 77)])  # it spans several slices
    monkeypatch.setattr(passages, "MOST_PASSAGES", 9000)
    monkeypatch.setattr(held_out, "REMEMBERED", 0)
    train, val = split_rows(found, None, 64, 0.1)
    assert shared(train, val) == [] and val.targets.sum() > 0.07 * len(found.ids)
    monkeypatch.setattr(held_out, "Passages", None)
    assert learnt(split_rows(found, None, 64, 0.1)[1]) == learnt(val)


@pytest.mark.parametrize("count", [100, 400])
def test_copies_of_short_documents_are_found_too_and_many_such_are_never_divided(tmp_path, count):
    short = [prose(40, seed) for seed in range(count)]
    train, val = split_rows(load(tmp_path, short + short[::2]), None, 64)
    assert val.targets.sum() > count and shared(train, val, 12) == []
    for side in (train, val) if count == 400 else ():
        assert set(learnt(side).split("<|eos|>")[1:-1]) <= set(short)


def test_text_that_is_all_repeats_is_all_trained_on(tmp_path):
    found = load(tmp_path, [NOTES[0][:200] * 50])
    train, val = split_rows(found, None, 64)
    assert (train.targets.sum(), len(val)) == (len(found.ids) - 1, 0)


def test_formulaic_text_still_gets_validation_that_is_no_copy(tmp_path):
    lines = [
        f"{n * 7919 % 1000}: the pump in the north shed was checked, and it was found in order.\n" for n in range(999)
    ]
    notes = ["".join(lines[at : at + 40]) for at in range(0, 999, 40)]
    train, val = split_rows(load(tmp_path, notes + notes[::4]), None, 64)
    assert val.targets.sum() > 1500 and shared(train, val, 200) == []


def test_the_sources_of_a_mix_keep_out_of_each_others_validation(tmp_path):
    quoting = [chat(f"Day {day}?", note[700:]) for day, note in enumerate(NOTES[15:])]
    chats = [chat(prose(20, seed), prose(80, -seed)) for seed in range(1, 61)]
    found = load(tmp_path, NOTES, NOTES[:10] + [prose(9000, 99)], chats[:40] + quoting, chats[20:], seq_len=999)
    train, val = split_rows(found, None, 999)
    assert shared(train, val) == [] and all(map(len, val.parts))


def test_what_repeats_the_validation_data_is_not_trained_on(tmp_path, capsys):
    own_val = load(tmp_path, [NOTES[3], edited(NOTES[4]), prose(200, 99) + NOTES[5][400:700], "Thanks!"])
    train, val = split_rows(load(tmp_path, [*NOTES, "Thanks!", "Thanks a lot!"]), own_val, 64)
    trained = learnt(train)
    assert learnt(val) == learnt(all_rows(own_val, 64)) and shared(train, val) == [] and NOTES[4][50:70] not in trained
    assert all(note[1:] in trained for note in [*NOTES[6:], NOTES[5][:400], NOTES[5][700:], "Thanks a lot!"])
    assert "hanks!" not in trained and "as the validation data has the same: 3," in capsys.readouterr().out


CHATS = [chat(prose(30, seed), prose(120, -seed)) for seed in range(1, 61)]


@pytest.mark.parametrize(
    ("data", "copy"),
    [(NOTES, NOTES), (NOTES, list(map(edited, NOTES))), (["la " * 999], ["la " * 999]), (CHATS, CHATS[::-1])],
)
def test_a_copy_of_the_data_is_refused_as_validation(tmp_path, data, copy):
    with pytest.raises(UserError, match="--val-data is a copy of --data"):
        split_rows(load(tmp_path, data, seq_len=999), load(tmp_path, copy, seq_len=999), 999)


def variants(record):
    asked, answer = (message["content"] for message in record["messages"])
    return [
        record,
        chat(asked.upper(), f" {answer}", system="Be brief."),
        chat(asked, f"Well, {answer}"),
        chat(asked, answer[:-5]),
        chat("Hi", "Hello", asked, answer, "Thanks", "Bye"),
    ]


@pytest.mark.parametrize("way", range(5))
def test_copies_of_a_conversation_are_never_on_both_sides(tmp_path, way):
    found = load(tmp_path, CHATS + [variants(record)[way] for record in CHATS], seq_len=999)
    train, val = split_rows(found, None, 999)
    assert (len(train), len(val)) == (104, 16) and shared(train, val) == []
    own_val = load(tmp_path, [variants(record)[way] for record in CHATS[:5]], seq_len=999)
    train, val = split_rows(load(tmp_path, CHATS, seq_len=999), own_val, 999)
    assert (len(train), len(val)) == (55, 5) and shared(train, val) == []


def test_a_greeting_a_system_prompt_and_another_wording_make_no_copy(tmp_path):
    talks = [chat("Hi", "Hello", f"Wording {n}?", prose(99, n % 9), system=prose(300, 0)) for n in range(60)]
    assert [len(side) for side in split_rows(load(tmp_path, talks, seq_len=999), None, 999)] == [52, 8]
    found, own_val = (load(tmp_path, some, seq_len=999) for some in (talks[:5], talks[9:12]))
    assert len(split_rows(found, own_val, 999)[0]) == 5


def test_a_reply_that_stands_elsewhere_is_held_out_only_for_want_of_others(tmp_path):
    again = [chat(f"Tell me {n}", record["messages"][1]["content"]) for n, record in enumerate(CHATS[:20])]
    train, val = split_rows(load(tmp_path, CHATS + again, seq_len=999), None, 999)
    assert len(val) == 8 and shared(train, val) == []


def test_the_pieces_of_a_long_conversation_stay_together(tmp_path):
    talks = [chat(*(f"<{n}> {prose(30, 99 * n + turn)}" for turn in range(20))) for n in range(20)]
    starts = [{"messages": talk["messages"][:size]} for talk in talks[:10] for size in (2, 8)]
    sides = split_rows(load(tmp_path, talks + starts, seq_len=200), None, 200)
    train, val = ({n for n in range(20) if f"<{n}>" in learnt(side)} for side in sides)
    assert (len(train), len(val)) == (17, 3)


@pytest.mark.parametrize(("count", "held"), [(1, 0), (2, 1), (11, 1), (30, 5), (48, 8), (100, 8), (400, 20)])
def test_a_small_file_holds_out_eight_conversations_or_a_sixth(tmp_path, count, held):
    found = load(tmp_path, [chat(f"{n:03}?", f"{n:03}.") for n in range(count)])
    assert [len(side) for side in split_rows(found, None, 64)] == [count - held, held]
    assert len(split_rows(found, None, 64, 0.001)[1]) == min(1, held)


def test_a_pair_that_is_in_the_validation_data_is_not_trained_on(tmp_path):
    pairs = [{"prompt": "A poem?", "chosen": prose(60, n), "rejected": prose(60, -n)} for n in range(1, 9)]
    found, own_val = (load(tmp_path, some, seq_len=99, pairs=True) for some in (pairs[:6], pairs[4:]))
    train, val = split_rows(found, own_val, 99)
    assert (len(train), len(val)) == (4, 4) and shared(train, val) == []


def test_in_a_private_run_no_row_decides_about_another(tmp_path):
    own_val = load(tmp_path, CHATS[:5], seq_len=999)
    found = load(tmp_path, CHATS + [variants(record)[2] for record in CHATS], seq_len=999)
    assert len(split_rows(found, own_val, 999, secret=True)[0]) == 115
    fewer = replace(found, chats=found.chats[:60])
    held = [set(split_rows(each, None, 999, 0.3, secret=True)[1].starts) for each in (found, fewer)]
    assert held[1] and held[1] == held[0] & set(fewer.chats["start"])


def test_a_run_of_the_third_release_keeps_its_held_out_part(tmp_path):
    found = load(tmp_path, NOTES + NOTES[-1:], kind=ThirdCorpus)
    train, val = split_rows(found, None, 64)
    assert np.array_equal(val.stream, found.ids[-round(0.05 * len(found.ids)) :]) and shared(train, val)
    assert len(split_rows(found, found, 64)[0].stream) == len(found.ids)
    assert len(split_rows(load(tmp_path, CHATS, seq_len=999, kind=ThirdCorpus), None, 999)[1]) in (3, 4)
