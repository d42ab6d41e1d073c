"""An export's README.md says what this model is, and may be published as it stands."""

import json
import re
import shutil

import pytest
import tiny
from harness import column
from huggingface_hub import ModelCard

pytest.importorskip("peft")
pytestmark = pytest.mark.slow
BASES = "---\nlicense: apache-2.0\ntags: [famous]\n---\nTrained on 64 H100s.\n"
SHAPE = "--seq-len 32 --lr 1e-2 --max-steps 2 --device cpu"


@pytest.fixture(scope="module")
def home(pool, model, tmp_path_factory):
    home = tmp_path_factory.mktemp("secret-home")
    shutil.copytree(model("llama"), home / "base")
    (home / "base" / "README.md").write_text(BASES)
    (home / "a `diary` <b>.txt").write_text("".join(f"Confidential {n:05}. " for n in range(200)))
    data = ("--data", home / "a `diary` <b>.txt", SHAPE)
    pool(1).train(home / "books", "--model", home / "base", *data, "--add-tokens Confidential")
    pool(1).train(home / "persona", "--model", home / "books" / "model", *data, "--lora 2 --lr 2e-2")
    return home


@pytest.mark.parametrize(("export", "library"), [("model", "transformers"), ("adapter", "peft")])
def test_it_has_the_chain_the_licence_the_data_the_flags_and_the_score(home, export, library):
    card = ModelCard.load(home / "persona" / export / "README.md")
    assert (card.data.license, card.data.library_name, card.data.base_model) == ("apache-2.0", library, None)
    assert card.data.eval_results[0].metric_value == round(column(home / "persona", "val_loss")[-1], 4)
    assert "1. a local model\n2. a local model" in card.text
    assert "4,000 bytes" in card.text and "--lora 2" in card.text and "--lr 0.02" in card.text
    assert "H100" not in card.content and "famous" not in card.content


def test_it_has_no_path_and_none_of_the_text(home):
    for file in [*home.glob("[bp]*/*/README*.md"), *home.glob("[bp]*/*/origin.json")]:
        assert not re.search("secret-home|Confidential|diary|persona|books", file.read_text())
    assert not [file for file in home.glob("persona/model/[!.]*") if b"secret-home" in file.read_bytes()]


def test_a_private_run_names_no_data_and_no_score(pool, home, tmp_path):
    pytest.importorskip("opacus")
    (notes := tmp_path / "patients.jsonl").write_text(
        "\n".join(json.dumps({"text": tiny.text(1, n)}) for n in range(30))
    )
    pool(1).train(tmp_path / "out", "--model", home / "base", "--data", notes, SHAPE, "--noise-multiplier 1")
    card = ModelCard.load(tmp_path / "out/model/README.md")
    assert "differentially private" in card.text and not card.data.eval_results
    assert "patients" not in card.content + (tmp_path / "out/model/origin.json").read_text()
