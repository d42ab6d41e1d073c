"""Secrets are masked by default, and a model learns neither them nor the mask. Every secret here is invented."""

import json
import random
import re
from collections import Counter
from unittest import mock

import pytest
import tiny
from harness import Refused
from test_cleaning import saved

import config
import corpus
from planning import corpora
from reading import masking
from reading.fields import Chat
from reading.sources import find
from tokenizing import tokens
from tokenizing.rules_2 import SecondCorpus
from tokenizing.rules_3 import ThirdCorpus
from tokenizing.tokenizer import train_tokenizer

BODY = "\n".join(["MIIEvQIBADANBgkqhkiG9w0BAQEFAASC" * 2] * 25 + ["c2Vj=="])
PEM = f"{'-' * 5}BEGIN RSA PRIVATE KEY-----\n{BODY}\n-----END RSA PRIVATE KEY-----"
MORE = " There is a good deal more to say about that."
KEY = "sk-FAKE1234abcd"
KEYS = [KEY, "sk-ant-api03-" + "aB3-" * 20, "ghp_" + "FAKE" * 9, "AKIA" + "FAKE" * 4, "hf_" + "aBcd" * 9]
KEYS += ["AIza" + "aB3dE" * 7, "xoxb-" + "1234-" * 4 + "abc", "eyJhbGciOiJIUzI1.eyJzdWIiOiIxMjM0.c2lnbmF0dXJl"]
KEYS += [PEM, PEM.replace("\n", "\\n"), PEM.replace("\n", "\n> "), PEM.partition("\n")[0], PEM[:1000]]
PHONES = [
    "090-1234-5678",
    "09012345678",
    "０９０－１２３４－５６７８",
    "03(1234)5678",
    "(03) 1234-5678",
    "0120 123 456",
]
PHONES += ["+81 90 1234 5678", "+1 (415) 555-0123", "(415) 555-0123", "415.555.0123", "07700 900123", "020 7946 0958"]
PHONES += ["415 555 0134", "4155550134", "06 12 34 56 78", "138 1234 5678"]
CARDS = ["4111 1111 1111 1111", "1234-5678-9012-3456", "4111111111111111", "3782 822463 10005"]
CARDS += ["４１１１　１１１１　１１１１　１１１１"]
EMAILS = ["a.b+c@mail.example.co.jp", "ｔａｒｏ＠ｅｘａｍｐｌｅ．ｃｏｍ"]
KINDS = {"key": KEYS, "phone": PHONES, "card": CARDS, "email": EMAILS}


def masked(*messages, personal=True):
    chat = Chat([{"role": "user", "content": text} for text in messages])
    return [message["content"] for message in masking.Masker(Counter(), personal).chat(chat).messages]


def log(*messages):
    """A WhatsApp export with a conversation for each pair of messages."""
    names = ("Bob", "Ann")
    return "".join(f"2026/01/{n // 2 + 1:02} 19:02 - {names[n % 2]}: {text}\n" for n, text in enumerate(messages))


def everything(data):
    return [vars(each) if isinstance(each, Chat) else "".join(each) for _, each in data.documents()]


def read(*paths, kind=corpus.Corpus, **options):
    read.corpus = kind(find(list(map(str, paths)))[0], **options)
    return everything(read.corpus)


@pytest.mark.parametrize(("kind", "secret"), [(kind, each) for kind in KINDS for each in KINDS[kind]], ids=range(36))
def test_a_secret_is_masked_wherever_a_block_ends(kind, secret):
    sentence = f"連絡は{secret}まで。Or {secret}."
    assert masked(sentence) == [sentence.replace(secret, f"[masked {kind}]")]
    assert masked(sentence, personal=False) == (masked(sentence) if kind == "key" else [sentence])
    reach = len(secret) + 20
    text = "あ" * 2 * reach + sentence + "い" * 3 * reach
    with mock.patch.object(masking, "REACH", reach):
        for cut in range(reach, len(text), 1 + reach // 40):
            masker = masking.Masker(Counter(), personal=True)
            assert "".join(masker.blocks([text[:cut], text[cut:]])) == text.replace(secret, "")
            assert masker.notes == {f"masked {masking.KINDS[kind]}": 2}


@pytest.mark.parametrize(
    "talk",
    [
        "The wifi password is «plum-Otter-4471».",
        "Password: «hunter2»",
        "DB_PASSWORD=«s3cret!x»",
        "I changed the password to «Tr0ub4dor&3» yesterday",
        "my password for the router is «sunshine», ok?",
        "the passphrase is «correct horse battery staple»",
        'the password is "«open the door»"',
        "«plum4471» is the wifi password",
        "My PIN is «4471» and the door code «90210»",
        "PIN: «1984»",
        "Password - «tigerlily»",
        "wifi password «Sterling»",
        "password is «swordfish» and do not tell anybody else about it",
        "the login is «ann@example.com» / «Tiger2019»",
        "The code for the door is «4471»",
        "パスワードは「«sakura»」です。カードは«4111-1111-1111-1111»です",
        "exp 12/28, cvv «123»",
        "pw «otterPlum»",
        "パスワードは«ume4471»です",
        "Wi-Fiのパスワード：«ｕｍｅ４４７１»",
        "パスワードは「«梅の木»」だよ",
        "パスワードは«ひまわり»だよ",
        "暗証番号は«４４７１»ね",
        "wifi password again?|it's «plum-Otter-4471»",
        "what's the wifi password?|«sunshine»",
        "what's the wifi password?|one sec\nfound it\n«plum4471»|thanks",
        "what's the wifi password?|It's «purple monkey dishwasher»",
        "Bob: whats the password\nodile42: «plum4471»",
        "Password:\n«hunter2»",
        "Wi-Fiのパスワード教えて|«ume4471»だよ",
        "パスワードなんだっけ？|«ひまわり»",
        "Send the API key|«f00dfeed-1234»",
        "aws_secret_access_key = «wJalrXUtnFEMI/K7MDENG/bPxRfiCYFAKEKEY»",
        "Authorization: Bearer «abcdef0123456789abcdef»",
        "APIキーは«abcdef0123456789»です",
        "TEL«03-1234-5678» ＦＡＸ«03-1234-5679» «090-1234-5678»/«080-1234-5678»,«070-1234-5678»",
        "call «+1\xa0(415)\xa0555\u20110134» about «4111\u202f1111\u202f1111\u202f1111»",
        "my PIN is «1984», don't forget|暗証番号は«1984»です。忘れないでね",
        "netflix pass is «Tiger2024!»|wifi: HomeNet / pass «sunshine99»|パスワは «abcd1234»",
        "password is «P@ss(word)1»|I changed the password to «bluemoon»",
        "パスワードを«sakura»に変えた|Wi-Fiのパスワード、«sakura»だよ|パスワード→«sakuramochi»",
        # These have no secret.
        "sk_buff_alloc_1024, 2021 2022 2023 2024 and 1500 2000 2500 3000. My bus pass is 40 pounds",
        "パスワードはリセットした|the password is long and annoying",
        "The password is on the fridge. My password was stolen in 2019, at 7pm.|Oh no",
        "I forgot my password|Typical",
        "what's the password?|not sure, ask mum at 19:30",
        "パスワードは冷蔵庫に貼ってある。コンパスは机の上|ありがとう",
        "I'll pass, and pin it to the board|Room 4471",
        "password = input('Password?')",
        "On 01-02-2026/03-04-2026 at 09.30, 1,234,567,890 yen, ISBN 978-4-00-310101-8, 0.123456789012345",
        "192.168.100.1 @ann task-1234567890ab sk-learn-tutorial hf_hub_download d[key] key: 0123456789abcdef0",
    ],
)
def test_what_is_named_as_a_secret_is_masked_and_nothing_else(talk):
    found = "|".join(masked(*re.sub("[«»]", "", talk).split("|")))
    assert masking.MASK.sub("«»", found) == re.sub("«.*?»", "«»", talk)


def test_blocks_of_any_size_give_the_whole_texts_result():
    rng = random.Random(0)
    parts = [KEY, *PHONES, *CARDS, *EMAILS, "password?\nplum4471", "pin: 4471", "\n", *tiny.text(1).split()[:20]]
    text = " ".join(rng.choices(parts, k=2000))
    whole = masking.Masker(Counter(), personal=True)
    expected = "".join(whole.blocks([text]))
    for size in (7, 333, 2500):
        masker = masking.Masker(Counter(), personal=True)
        with mock.patch.object(masking, "REACH", 800):
            assert "".join(masker.blocks(text[at : at + size] for at in range(0, len(text), size))) == expected
        assert masker.notes == whole.notes and masker.notes.total() > 500


def test_prepared_data_loses_only_its_keys_in_every_part(tmp_path):
    call = {"function": {"name": "mail", "arguments": {"to": "a@example.com", "key": KEY, "password": "plum"}}}
    answer = {"role": "assistant", "content": "090-1234-5678", "reasoning_content": KEY, "tool_calls": [call]}
    path = saved(
        tmp_path / "a.jsonl", json.dumps({"system": KEY, "messages": [{"role": "user", "content": "?"}, answer]})
    )
    plain = str(read(path, masks=False))
    assert str(read(path)) == plain.replace(KEY, "[masked key]") != plain and read.corpus.notes["masked keys"] == 3
    assert not re.search("example|1234|plum", str(read(path, clean=("contacts",))))
    pair = saved(tmp_path / "b.jsonl", json.dumps({"prompt": f"Is {KEY} good?", "chosen": "No.", "rejected": KEY}))
    assert "FAKE" not in str(read(pair, preferences=True)) and read.corpus.notes["masked keys"] == 2
    text = saved(tmp_path / "c.txt", f"key = '{KEY}' # 090-1234-5678")
    assert read(text) == ["key = '' # 090-1234-5678"]
    assert "F" not in json.loads(train_tokenizer("char", [read.corpus]))["model"]["vocab"]


def test_a_password_is_masked_wherever_any_log_repeats_it(tmp_path):
    train = saved(tmp_path / "a.txt", log("It won't connect", f"retry plum4471!{MORE}", "marmalade, I think", "Yes"))
    val = saved(tmp_path / "b.txt", log("Hi", "Hi", "password upstairs?", "marmalade btw", "my password is plum4471"))
    for speaker in ("Ann", "none"):
        cfg = config.parse(["--data", str(train), "--val-data", str(val), "--speaker", speaker])
        both = corpora.find(cfg, False, False, False)[0]
        assert not re.search("plum|marmalade", found := str(list(map(everything, both)))) and "I think" in found
    digest = both[0].digest
    saved(val, log("Hi", "Hi"))
    assert corpora.find(cfg, False, False, False)[0][0].digest != digest  # or the cache would keep the old masks


def test_a_common_word_that_once_answered_the_question_stays_elsewhere(tmp_path):
    path = saved(tmp_path / "a.txt", log("password?", "perfect", *["Tea?", "perfect"] * 25))
    assert str(read(path, speaker=("Ann",))).count("perfect") == 25


def test_in_a_private_run_no_document_changes_another(tmp_path):
    path = saved(tmp_path / "a.txt", log("password?", "plum4471\nA\nB\nC\nagain, plum4471" + MORE, "Room?", "plum4471"))
    first, second = map(str, read(path, speaker=("Ann",), private=True))
    assert "plum" not in first and "plum" in second


def test_a_mask_is_no_target_but_a_users_own_brackets_are(tmp_path):
    path = saved(tmp_path / "a.txt", log("Mail?", "a@example.com or user[email]" + MORE, "Key?", KEY))
    found = tokens.load_tokens(
        corpus.Corpus(find([str(path)])[0], speaker=("Ann",)), coder := tiny.byte_tokenizer(), 99
    )
    assert "[masked email] or" in coder.decode(found.ids.tolist())
    assert (
        coder.decode(found.ids[found.is_target].tolist(), skip_special_tokens=True).strip() == "or user[email]" + MORE
    )


def test_a_reply_that_only_gives_a_secret_is_only_context(tmp_path):
    talk = (
        log("Number?", "call 415 555 0134") + log("Thanks", "Any time") + log("Key?", KEY) + log(*"ab", "PIN?", "4471")
    )
    (chat,) = read(saved(tmp_path / "a.txt", talk), speaker=("Ann",))
    replies = [(turn["content"], turn.get("weight")) for turn in chat["messages"][1::2]]
    assert replies == [("call [masked phone]", 0), ("Any time", None), ("[masked key]", 0), ("b", None)]
    assert read.corpus.notes["replies that only give a secret"] == 3


@pytest.mark.parametrize("kind", [SecondCorpus, ThirdCorpus])
def test_an_earlier_run_goes_on_with_what_it_began_with(tmp_path, kind):
    text = f"{KEY} TEL090-1234-5678 a@example.com 415 555 0134 password: plum4471\n" + "吾輩《わがはい》\n" * 9
    assert read(path := saved(tmp_path / "a.txt", text), kind=kind) == [text]
    then = text.replace("090-1234-5678", "[phone]").replace("a@example.com", "[email]")
    assert read(path, kind=kind, clean=("contacts",)) == [then]


def test_the_shortest_command_masks_and_counts_but_a_private_run_does_not_count(pool, job, tmp_path):
    path = saved(tmp_path / "a.txt", log("wifi password?", "it's plum4471", "Number?", "415 555 0134", *"abcdef"))
    flags = (*job, "--seq-len 64 --val-fraction 0 --batch-size 2 --max-steps 2 --speaker Ann --data", path)
    pool(1).train(tmp_path / "a", *flags, "--stop-after 1")
    assert re.search("masked +passwords: 1; phone numbers: 1", pool(1).output) and "plum" not in pool(1).output
    with pytest.raises(Refused, match=r"--no-mask \(False, now True\)"):
        pool(1).train(tmp_path / "a", *flags, "--no-mask")
    pool(1).train(tmp_path / "b", *flags, "--show-rows 2 --dry-run --no-mask")
    assert "plum4471" in pool(1).output and not re.search("(?m)^masked", pool(1).output)
    pool(1).train(tmp_path / "c", *flags, "--show-rows 2 --dry-run --lora 2 --noise-multiplier 1")
    assert not re.search("plum|passwords|phone numbers", pool(1).output)
