"""A file may have the name of a flag's keyword, and --resume must not take one for the other."""

import pytest

import config
from flags import run_flags


def resumed(folder, flags, monkeypatch, elsewhere):
    """Record a run that was started in `folder`, beside files named self and char, and go on with it."""
    for name in ("self", "char", "other", "run/checkpoints"):
        (folder / name).mkdir(parents=True)
    monkeypatch.chdir(folder)
    run_flags.write(folder / "run", flags, config.path_flags())
    monkeypatch.chdir(folder / "other" if elsewhere else folder)
    return config.parse(["--resume", str(folder / "run")])


@pytest.mark.parametrize("name", ["self", "char"])
def test_data_with_the_name_of_a_keyword_is_found_from_another_folder(tmp_path, monkeypatch, name):
    assert resumed(tmp_path, {"data": [name]}, monkeypatch, elsewhere=True).data == (str(tmp_path / name),)


@pytest.mark.parametrize(
    ("flag", "word", "more"),
    [
        ("teacher", "self", {"data": ["other"]}),
        ("teacher", "./self", {}),
        ("tokenizer", "char", {"from_scratch": True}),
        ("tokenizer", "./char", {}),
    ],
)
def test_a_keyword_stays_a_keyword_and_a_path_stays_a_path(tmp_path, monkeypatch, flag, word, more):
    assert getattr(resumed(tmp_path, {flag: word} | more, monkeypatch, elsewhere=False), flag) == word
