"""--clean, zip files, and a file that changes while it is read."""

import io
import json
import os
import random
import zipfile
from collections import Counter
from unittest import mock

import pytest
import tiny
from harness import CASES

import config
import corpus
from errors import UserError
from objective import Objective
from planning import mixing, resolve
from reading import aozora, archives, change_check, decoding
from reading.sources import find
from technique import Plain
from tokenizing import tokens

RULE = "-" * 55
BOOK = f"""猫の本
名無しの権兵衛

{RULE}
【テキスト中に現れる記号について】

《》：ルビ
（例）吾輩《わがはい》
{RULE}

［＃５字下げ］一［＃「一」は中見出し］

　吾輩《わがはい》は一番｜獰悪《どうあく》な猫である。
［＃改ページ］
　毛を※［＃「てへん＋劣」、第3水準1-84-77］《むし》られた。



底本：「猫の本」架空書房
　　　1905（明治38）年発行

入力：某
青空文庫作成ファイル：
このファイルは、インターネットの図書館、青空文庫（http://www.aozora.gr.jp/）で作られました。
"""
PROSE = "一\n\n　吾輩は一番獰悪な猫である。\n　毛を挘られた。\n"
SHIPPED = BOOK.replace("\n", "\r\n").encode("cp932")


def read(*paths, clean=("aozora",)):
    source = corpus.Corpus(find(list(map(str, paths)), zips="aozora" in clean)[0], clean=clean)
    found = [getattr(document, "messages", None) or "".join(document) for _, document in source.documents()]
    return found, +source.notes


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", SHIPPED),
        ("a.txt", BOOK.encode("utf-8-sig")),
        ("a.jsonl", json.dumps({"text": BOOK})),
        ("a.zip", zipped({"neko.txt": SHIPPED})),
        ("a.ZIP", zipped({"../up/NEKO.TXT": SHIPPED}, zipfile.ZIP_STORED)),
    ],
    ids=range(5),
)
def test_a_book_is_only_its_prose(tmp_path, name, content):
    found, notes = read(saved(tmp_path / name, content))
    assert found == [PROSE]
    assert notes == {"Aozora headers": 1, "Aozora footers": 1, "editorial notes": 3, "ruby marks": 3} | {
        "notes on rare characters, now the character": 1
    }


@pytest.mark.parametrize(
    ("line", "plain"),
    [
        ("※［＃「口＋世」、U+546D、135-7］", "呭"),
        ("※［＃「魚＋師のつくり」、第4水準2-93-37］", "魳"),
        ("時※［＃二の字点、1-2-22］", "時〻"),
        ("※［＃「目＋争」、135-7］る", "※る"),
        ("※［＃「字」、U+D800、1-1］※［＃「字」、第3水準1-99-99］", "※※"),
        ("※［＃始め二重山括弧、1-1-52］題※［＃終わり二重山括弧、1-1-53］", "《題》"),
        ("※［＃「てへん＋劣」、第3水準1-84-77］る［＃「※［＃「てへん＋劣」、第3水準1-84-77］る」に傍点］", "挘る"),
        ("あ［＃「［あ］」は底本では「お」］", "あ"),
        ("※印と［括弧］と｜棒", "※印と［括弧］と｜棒"),
        ("ます／＼、しみ／″＼", "ます〳〵、しみ〴〵"),
    ],
)
def test_the_notation(line, plain):
    assert aozora.without_notation(line, Counter()) == plain


def test_joined_books_lose_each_header_and_footer_and_other_text_nothing(tmp_path):
    unclosed = BOOK.partition("\n\n入力")[0] + "\n\n"
    (found,), _ = read(saved(tmp_path / "all.txt", BOOK * 60 + unclosed + BOOK))
    assert found == PROSE * 62
    other = f"A title\n\n{RULE}\n{tiny.text(1200)}"
    assert read(saved(tmp_path / "other.txt", other)) == ([other], {})


def test_other_text_keeps_its_brackets_and_a_book_gets_its_accents(tmp_path):
    assert read(CASES / "not_aozora.txt") == ([(CASES / "not_aozora.txt").read_text()], {})
    assert read(CASES / "accent_book.txt")[0] == ["　角のcaféで珈琲を飲んだ。\n　看板にはCrème brûléeとあった。\n"]
    assert aozora.with_accents("〔l'oe&uvre franc,aise〕と〔注〕と〔s'il〕") == "l'œuvre françaiseと〔注〕と〔s'il〕"


def test_a_book_is_cleaned_unasked_and_text_that_only_looks_like_one_is_not(tmp_path):
    def by_default(text, *clean):
        return read(saved(tmp_path / "a.txt", text), clean=clean)[0][0]

    assert (by_default(BOOK), by_default(BOOK, "no-aozora")) == (PROSE, BOOK)
    assert by_default("一番｜獰悪《どうあく》な猫［＃「猫」に傍点］\n") == "一番獰悪な猫\n"
    assert by_default("吾輩《わがはい》は猫\n" * 6) == "吾輩は猫\n" * 6
    for text in (
        (CASES / "not_aozora.txt").read_text(),
        "小説《こころ》と連作《ひまわり》と映画《となりのトトロ》\n底本：未定\n本文\n",
        "作品《ひまわり》\n" * 6 + "作品《星月夜》\n",
        "ルビは｜漢字《かんじ》、注記は［＃改ページ］や［＃改丁］と書く。青空文庫の決まりだ。\n",
    ):
        assert by_default(text) == text


def test_a_mix_reads_no_file_again_for_every_later_source(tmp_path):
    paths = [str(saved(tmp_path / f"{n}.jsonl", f'"{tmp_path} {n}"\n"the same"\n')) for n in range(12)]
    cfg = config.Config(data=tuple(paths), data_weights=(1.0,) * 12, clean=("duplicates",), seq_len=8)
    whole = corpus.Corpus(find(paths)[0], mixes=True, clean=cfg.clean)
    with mock.patch.object(decoding, "text_blocks", wraps=decoding.text_blocks) as opened:
        parts = mixing.load_tokens(whole, paths if cfg.data_weights else (), tiny.tokenizer(), cfg.seq_len).parts
    assert [part.info["documents"] for part in parts] == [2] + [1] * 11
    assert max(Counter(call.args[0] for call in opened.call_args_list).values()) <= 4


def test_the_banner_counts_what_was_cleaned(pool, job, tmp_path):
    flags = (*job, "--dry-run --data", saved(tmp_path / "a.txt", SHIPPED))
    pool(1).train(tmp_path / "out", *flags)
    assert "ruby marks: 3" in pool(1).output
    pool(1).train(tmp_path / "out", *flags, "--clean no-aozora")
    assert "ruby marks" not in pool(1).output


def test_a_folder_has_its_zip_files_read_only_if_asked_or_if_there_is_nothing_else(tmp_path):
    saved(tmp_path / "a.zip", zipped({"a.txt": "packed", "fig.png": b"\0", "__MACOSX/._a.txt": b"\0"}))
    assert read(tmp_path, clean=()) == (["packed"], {})
    assert find([str(tmp_path)])[1] == [f"{tmp_path}/a.zip, {name}" for name in ("__MACOSX/._a.txt", "fig.png")]
    saved(tmp_path / "b.txt", "loose")
    assert (read(tmp_path, clean=())[0], read(tmp_path)[0]) == (["loose"], ["packed", "loose"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (zipped({"a.txt": "a" * 600, "b.txt": "a" * 600}), "a.zip unpacks to over"),
        (zipped({"a.png": "a"}), "a.zip has no .txt"),
        (zipped({"a.txt": "a"}, zipfile.ZIP_BZIP2), "packed in an unusual way"),
        (zipped({"a.txt": "one\n\0"}), "a.zip, a.txt, line 2: "),
        (zipped({"a.txt": "a"})[:-30], "a.zip is a damaged zip file"),
    ],
    ids=range(5),
)
def test_a_zip_file_that_cannot_be_read_says_why(tmp_path, content, message):
    with mock.patch.object(archives, "MOST_BYTES", 1000), pytest.raises(UserError, match=message):
        read(saved(tmp_path / "a.zip", content))


def test_a_flipped_bit_in_a_zip_file_gives_the_book_or_an_error(tmp_path):
    whole, rng, refused = zipped({"neko.txt": SHIPPED}), random.Random(0), 0
    for at in [*range(40), *range(len(whole) - 80, len(whole)), *rng.sample(range(len(whole)), 30)]:
        damaged = bytearray(whole)
        damaged[at] ^= 1 << rng.randrange(8)
        try:
            assert read(saved(tmp_path / "a.zip", bytes(damaged)))[0] == [PROSE]
        except UserError as error:
            refused += "a.zip" in str(error)
    assert refused > 30


def test_repeated_documents_are_dropped_and_counted(tmp_path):
    long = tiny.text(20)
    files = saved(tmp_path / "a.txt", long), saved(tmp_path / "b.txt", long.replace("\n", " \r\n").encode("utf-16"))
    rows = saved(tmp_path / "c.jsonl", "".join(json.dumps({"text": t}) + "\n" for t in ("one", long, "two", "one ")))
    with mock.patch.object(decoding, "BLOCK", 64):
        assert read(*files, rows, clean=("duplicates",)) == ([long, "one", "two"], {"repeated documents": 3})
    chats = saved(tmp_path / "d.json", json.dumps(tiny.chats(3) + tiny.chats(3)[:2]))
    assert read(chats, clean=("duplicates",)) == (
        [chat["messages"] for chat in tiny.chats(3)],
        {"repeated documents": 2},
    )


def test_in_a_mix_the_first_source_keeps_a_repeated_document(tmp_path):
    def documents(first):
        files = [
            saved(tmp_path / name, json.dumps(texts)) for name, texts in (("a.json", first), ("b.json", ["x", "y"]))
        ]
        cfg = config.parse(["--data", *map(str, files), *["--data-weights", "1", "1", "--clean", "duplicates"]])
        (whole,), _ = resolve.find_corpora(Plain(cfg), Objective(cfg))
        mix = mixing.load_tokens(whole, cfg.data if cfg.data_weights else (), tiny.tokenizer(), cfg.seq_len)
        return [part.info["documents"] for part in mix.parts]

    assert (documents(["x", "z"]), documents(["w", "z"])) == ([2, 1], [2, 2])
    with pytest.raises(UserError, match="b.json repeats an earlier source"):
        documents(["y", "x"])


@pytest.mark.parametrize("name", ["a.txt", "a.zip"])
def test_a_draft_that_was_read_and_discarded_is_not_cached(tmp_path, name):
    """It is restored before the reading ends, with its date. A streamed file is caught by its bytes alone."""
    texts = [f"{tmp_path} the {word} sees" for word in ("cat", "dog")]
    final, draft = (zipped({"a.txt": text}, zipfile.ZIP_STORED) if "zip" in name else text for text in texts)
    path, encode_texts = saved(tmp_path / name, final), tokens.encode_texts
    dates = path.stat()

    def while_editing(documents, *more):
        def edited():
            saved(path, draft)
            place, blocks = next(documents)
            yield place, list(blocks)
            os.utime(saved(path, final), ns=(dates.st_atime_ns, dates.st_mtime_ns))
            yield from documents

        return encode_texts(edited(), *more)

    def load():
        return tokens.load_tokens(corpus.Corpus(find([str(path)])[0]), tiny.tokenizer(), 8)

    stamp = change_check.stamp if "zip" in name else lambda path: ()
    with (
        mock.patch.object(tokens, "encode_texts", while_editing),
        mock.patch.object(change_check, "stamp", stamp),
        pytest.raises(UserError, match=f"{name} changed while it was being read"),
    ):
        load()
    assert tiny.tokenizer().decode(load().ids[:-1].tolist()) == texts[0]
