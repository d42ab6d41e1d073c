"""Tokens that the model has yet to learn: a larger embedding for new ones, and the rows of it that LoRA trains."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from checkpoint import Saved
from config import ModelSpec
from control import Ranks
from errors import UserError
from modeling import vocabulary
from modeling.derived import Derived
from planning.banner import some
from system import console, hub
from technique import Plain
from tokenizing.tokenizer import load_tokenizer
from tokenizing.tokens import Tokens


@dataclass(frozen=True)
class NewTokens:
    """All ranks make the same calls."""

    technique: Plain
    spec: ModelSpec
    config: Any  # the model's Hugging Face config
    tokenizer: Any
    encoded: list[Tokens]
    ranks: Ranks
    begins_a_run: bool  # only then is it still open what LoRA trains

    @property
    def chooses_rows(self) -> bool:
        has_an_adapter = self.spec.base != self.spec.model  # which keeps the rows that it has
        return self.begins_a_run and bool(self.spec.lora) and not (self.technique.secret_data or has_an_adapter)

    def make_room(self, saved: Saved | None) -> Derived:
        """Grow the embedding in `config`, and choose the rows that LoRA trains. A run keeps what it began with."""
        spec, had = self.spec, self.config.get_text_config().vocab_size
        derived = Derived.of_a_run(saved.state["settings"] if saved else {})
        largest = max(item.info["largest_id"] for item in self.encoded)
        if saved:
            rows = derived.vocabulary
        else:
            rows = vocabulary.rows_needed(spec, self.tokenizer, 0 if self.technique.hides_data else largest)
        rows = rows if rows > had else 0
        if largest >= (rows or had):
            raise UserError(
                f"the data has tokens that {spec.model} lacks; in a new run, name their tokenizer with --tokenizer"
            )
        if rows:
            vocabulary.grow(self.config, rows)
            console.row("tokens", f"the embedding grows from {had:,} to {rows:,} rows")
        derived = replace(derived, vocabulary=rows, recomputes=self.technique.recomputes)
        if self.chooses_rows:
            added = {*range(had, rows), *self.tokenizer.convert_tokens_to_ids(list(spec.add_tokens))}
            derived = replace(derived, token_rows=tuple(sorted(added)))
            derived = derived if self.awaits_weights else self.with_untrained_rows(derived)
        self.show(derived)
        if spec.tokenizer and not spec.from_scratch:
            self.check_numbering()
        return derived

    @cached_property
    def awaits_weights(self) -> bool:
        """Only the weights show which tokens are untrained, and they are not downloaded until a plan has been found."""
        base, revision = self.spec.base, self.spec.revision(self.spec.base)
        ask = self.ranks.peers.from_rank_0
        return self.chooses_rows and not ask(lambda: vocabulary.is_at_hand(base, revision, self.config))

    def with_untrained_rows(self, derived: Derived) -> Derived:
        """With the rows of the special tokens that the run uses and the model was never trained on."""

        def look() -> list[int]:
            data = self.encoded[0]
            # If the data may not decide, the template's tokens count.
            parts = [None] if self.technique.hides_data else [part.ids for part in data.all_parts]
            used = {token for ids in parts for token in vocabulary.special_in(self.tokenizer, ids)}
            known = set(derived.token_rows)
            return sorted(known | vocabulary.untrained(self.spec, self.config, used - known))

        return replace(derived, token_rows=tuple(self.ranks.peers.from_rank_0(look)))

    def show(self, derived: Derived) -> None:
        if names := [repr(self.tokenizer.convert_ids_to_tokens(number)) for number in derived.token_rows]:
            console.row("tokens", f"LoRA also trains the rows of {some(names, 6)}, which the model has not learnt")

    def check_numbering(self) -> None:
        """Full tuning can learn another tokenizer, which may be the aim. LoRA cannot, as its embedding is frozen."""
        spec = self.spec
        if Path(spec.tokenizer or "") == Path(spec.base):
            return
        try:
            own = load_tokenizer(replace(spec, tokenizer=None)).get_vocab()
        except hub.Unreachable:
            raise
        except UserError:  # the model comes without one
            return
        theirs = self.tokenizer.get_vocab()
        if sum(theirs.get(token) != number for token, number in own.items()) <= len(own) / 10:
            return
        fault = f"{spec.tokenizer} numbers its tokens differently from {spec.model}"
        if self.chooses_rows:
            raise UserError(f"{fault}, and LoRA cannot learn them anew; drop --tokenizer, or drop --lora")
        console.warn(f"{fault}, which must learn them all anew")
