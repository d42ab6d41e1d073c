"""The tokenizer: the model's own, another one, or one trained on the user's text."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from tokenizers import decoders, models, pre_tokenizers, trainers

import errors
from config import ModelSpec
from corpus import Corpus
from errors import UserError, first_line
from reading.fields import Chat
from system import console, hub
from tokenizing import published
from tokenizing.dialect import Dialect
from tokenizing.template import SIMPLE_TEMPLATE

EOS, UNKNOWN = "<|endoftext|>", "<|unknown|>"
BPE_SAMPLE = 30_000_000  # bytes that BPE learns from; its memory grows with them
PIECE = 10_000  # characters; the sample is taken in such pieces, evenly through the corpus


def load_tokenizer(
    spec: ModelSpec, advice: str = "give --tokenizer NAME, DIR, char or bpe:N", version: int = Corpus.version
) -> Any:
    """Load the model's tokenizer, or that of --tokenizer. Before token rules 3, its class decided the ids."""
    bare_adapter = spec.base != spec.model and not Path(spec.model, "tokenizer_config.json").exists()
    name = spec.tokenizer or (spec.base if bare_adapter else spec.model)
    hub.fetch_tokenizer(name, spec.revision(name))
    try:
        load = published.load if version > 2 else transformers.AutoTokenizer.from_pretrained
        tokenizer = load(name, trust_remote_code=spec.trust_remote_code, revision=spec.revision(name))
    except UserError:
        raise
    except Exception as error:  # each tokenizer class fails in its own way
        reason = f"cannot load a tokenizer from {name!r} ({first_line(error)}); {advice}"
        raise hub.fault_behind(error) or UserError(errors.missing_package(error, name) or reason) from None
    if published.is_empty(tokenizer):
        raise UserError(f"{name} has no tokenizer files; {advice}")
    if tokenizer.eos_token_id is None:
        raise UserError(f"the tokenizer of {name} has no end token, so it is not a causal language model's; {advice}")
    return tokenizer


def add_tokens(tokenizer: Any, words: Sequence[str]) -> None:
    """Add the words as ordinary tokens, so that they stay in a reply. One that is there keeps its id and kind."""
    known = tokenizer.get_added_vocab()
    tokenizer.add_tokens([tokenizers.AddedToken(word, normalized=False) for word in words if word not in known])
    if words and tokenizer.is_fast:
        _keep_accents(tokenizer.backend_tokenizer, words)


def _keep_accents(backend: Any, words: Sequence[str]) -> None:
    """Make a byte-level decoder give back added tokens as they were typed. It would take their é for one byte."""
    steps = []
    for word in words:
        spelt = published.spelt_in_bytes(word)
        # A word that the vocabulary has, such as é, stands there for a byte, and must go on doing so.
        is_new = backend.model.token_to_id(word) is None
        if is_new and backend.decoder and backend.decoder.decode([word]) != word == backend.decoder.decode([spelt]):
            steps.append(decoders.Replace(tokenizers.Regex(rf"\A{re.escape(word)}\z"), spelt))
    if steps:
        backend.decoder = decoders.Sequence([*steps, backend.decoder])


def from_json(text: str) -> Any:
    backend = tokenizers.Tokenizer.from_str(text)
    unknown = UNKNOWN if backend.token_to_id(UNKNOWN) is not None else None
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=EOS, unk_token=unknown, clean_up_tokenization_spaces=False
    )


def texts(corpus: Corpus) -> Iterator[str]:
    """Yield the corpus's text. Conversations come as the simple template spells them, with reasoning and calls."""
    speller = from_json(tokenizers.Tokenizer(models.BPE({EOS: 0}, [])).to_str())
    speller.chat_template = SIMPLE_TEMPLATE
    simple = Dialect(speller)
    with console.byte_progress("vocabulary", corpus.size) as advance:
        for _, document in corpus.documents(advance):
            if isinstance(document, Chat):
                for message in simple.rewrite(document)[0].messages:
                    yield f"{message['role'].capitalize()}:\n{message['content']}\n"
            else:
                yield from document


def train_tokenizer(kind: str, corpora: Sequence[Corpus]) -> str:
    """Train a `char` or `bpe:N` tokenizer on the first corpus, and return its JSON. `char` reads all the corpora."""
    if kind == "char":
        letters: set[str] = set()
        for corpus in corpora:
            for text in texts(corpus):
                letters.update(text)
        vocabulary = {token: i for i, token in enumerate([EOS, UNKNOWN, *sorted(letters)])}
        backend = tokenizers.Tokenizer(models.BPE(vocabulary, [], unk_token=UNKNOWN))
        backend.decoder = decoders.Fuse()
        backend.add_special_tokens([EOS, UNKNOWN])
        return str(backend.to_str())
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)  # bytes, so that no text is unknown
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=int(kind.removeprefix("bpe:")),
        special_tokens=[EOS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(even_sample(corpora[0]), trainer)
    return str(backend.to_str())


def even_sample(corpus: Corpus) -> list[str]:
    """Take pieces evenly from the whole corpus. Whenever they get too many, half go and the stride doubles."""
    sample: list[str] = []
    stride, size = 1, 0
    pieces = (text[start : start + PIECE] for text in texts(corpus) for start in range(0, len(text), PIECE))
    for i, piece in enumerate(pieces):
        if i % stride == 0:
            sample.append(piece)
            size += len(piece.encode())
        if size > BPE_SAMPLE:
            sample, stride = sample[::2], 2 * stride
            size = sum(len(kept.encode()) for kept in sample)
    return sample


def vocabulary_digest(tokenizer: Any) -> str:
    """Hash what each id means. Unlike a hash of the tokenizer's JSON, this outlives a library upgrade."""
    return hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()
