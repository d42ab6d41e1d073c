"""What a run forgot: the model answers general questions before its first step, and again after its last."""

from dataclasses import asdict

from reading.sources import KNOWLEDGE, REPORT
from run_files import knowledge, metrics_log, talking
from run_files.metrics_log import Row
from running.samples import Prompt, Samples, short
from system import console
from tokenizing import cache
from tokenizing.prompting import asked_plainly

ANSWER_TOKENS, MOST_SHOWN = 48, 3


class Forgetting:
    """All ranks make the same calls and share the answering, and rank 0 keeps the record."""

    def __init__(self, samples: Samples) -> None:
        self.samples, self.job = samples, samples.job
        self.cfg, self.peers, self.path = self.job.cfg, self.job.ranks.peers, self.job.cfg.folder / KNOWLEDGE
        can_chat = self.job.tokenizer.chat_template and not self.cfg.from_scratch
        self.active = bool(can_chat and samples.can_sample and self.cfg.samples != 0)

    def prompts(self) -> list[Prompt]:
        tokenizer, config, found = self.job.tokenizer, self.job.architecture, []
        for question, ids in asked_plainly(tokenizer, knowledge.QUESTIONS).items():
            request = talking.fitted(config, tokenizer, ids, ANSWER_TOKENS)
            if request.ids == ids and max(ids) < config.get_text_config().vocab_size:  # else it cannot read all of it
                found.append(Prompt(question, request, is_chat=True))
        return found

    def ask_before(self, model: str) -> None:
        """Ask the starting model. `model` is its fingerprint, by which later runs find its answers in the cache."""
        if not (self.active and (prompts := self.prompts())):
            return
        built = self.cfg.quantize, self.cfg.lean, self.cfg.add_tokens, str(self.job.dtype)
        key = ["general answers", model, built, sorted(self.samples.sampler.ends, key=str), [*map(asdict, prompts)]]
        answers = self.peers.from_rank_0(lambda: cache.recall(key)) or self.samples.answers(prompts)
        if answers and self.job.ranks.rank == 0:
            cache.remembered(key, lambda: answers)
            self.write([{"question": p.text, "before": said} for p, said in zip(prompts, answers, strict=True)])

    def is_due(self, step: int) -> bool:
        """Whether the record lacks this step's answers. Only rank 0 can tell."""
        return self.can_forget() and not self.facts(step)

    def can_forget(self) -> bool:
        return self.active and any(knowledge.knew(row, "before") for row in self.record())

    def ask_after(self, step: int) -> None:
        """Ask the questions again, unless the starting model knew none and so had nothing to forget."""
        if not (self.active and self.peers.from_rank_0(self.can_forget)):
            return
        rows = {row["question"]: row for row in self.record()}
        prompts = self.prompts()
        if (answers := self.samples.answers(prompts)) and rows:
            pairs = zip(prompts, answers, strict=True)
            self.write([rows[p.text] | {"step": step, "after": said} for p, said in pairs if p.text in rows])

    def write(self, rows: list[Row]) -> None:
        metrics_log.write_rows(self.path, rows, ensure_ascii=False)

    def record(self) -> list[Row]:
        return knowledge.read(self.path.parent) if self.job.ranks.rank == 0 else []

    def facts(self, step: int) -> Row:
        """Return the check's entry in summary.json, or nothing if its last answers are of another step."""
        score = knowledge.totals([row for row in self.record() if row.get("step") == step])
        return {"general_knowledge": score} if score else {}

    def show(self, step: int) -> None:
        if self.is_due(step):
            console.row("knowledge", "the general questions were not all answered; the same command asks them again")
        if not (facts := self.facts(step)):
            return
        console.row("knowledge", knowledge.in_words(facts["general_knowledge"]))
        lost = knowledge.lost(self.record())
        for row in lost[:MOST_SHOWN]:
            console.row("lost", f"{row['question']} -> {short(row['after'])}")
        if lost[MOST_SHOWN:]:
            console.row("", f"{self.path.with_name(REPORT)} lists all {len(lost)} that were lost")
