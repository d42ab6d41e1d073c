"""The sampler beside generate, generate_batch and llama.cpp, in one thread each and by CPU time."""

import json
import os
import shutil
import socket
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import inputs
import torch
import transformers
from common import ROOT, Background, Options, python, ratio, read_json, run, table, words

from modeling.sampling import Request, Sampler

SYSTEM = (
    "You are the assistant of a public library in a small town. Visitors of all ages ask you for help with reading, "
    "writing, homework and everyday questions. Answer in plain English, in one or two short sentences. Be polite and "
    "exact. If you do not know something, say so, and suggest asking at the front desk. Never invent the title of a "
    "book, and never give medical or legal advice."
)
PROMPTS, TOKENS, BATCH_SIZES, SLOTS = 200, 64, (32, 64, 100), 8
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
Rows = list[list[int]]
Timed = tuple[float, Rows]


def timed(side: Callable[[Rows], Rows], prompts: Rows) -> Timed:
    began = time.process_time()
    replies = side(prompts)
    return time.process_time() - began, replies


def up_to_the_end(reply: list[int], end: int) -> list[int]:
    return reply[: reply.index(end) + 1] if end in reply else reply


@torch.inference_mode()  # as in generate.py
def ours(lm: Any, end: int, prompts: Rows) -> Rows:
    return Sampler(lm, lm.device).generate([Request(ids, TOKENS) for ids in prompts], {end})


def generate(lm: Any, end: int, size: int, prompts: Rows) -> Rows:
    """The prompts are sorted by length, so that its batches have little padding."""
    replies: Rows = []
    for first in range(0, len(prompts), size):
        width = max(map(len, batch := prompts[first : first + size]))
        tokens = torch.tensor([[end] * (width - len(ids)) + ids for ids in batch])
        mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in batch])
        output = lm.generate(input_ids=tokens, attention_mask=mask, max_new_tokens=TOKENS, pad_token_id=end)
        replies += [up_to_the_end(reply, end) for reply in output[:, width:].tolist()]
    return replies


def generate_batch(lm: Any, end: int, prompts: Rows) -> Rows:
    """Its pages are small enough for the system prompt's to be shared."""
    settings = transformers.ContinuousBatchingConfig(page_size=32, num_blocks=1024, max_batch_tokens=256)
    greedy = transformers.GenerationConfig(max_new_tokens=TOKENS, eos_token_id=end, pad_token_id=end, do_sample=False)
    results = lm.generate_batch(prompts, greedy, continuous_batching_config=settings)
    replies = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    return [up_to_the_end(replies[tuple(ids)], end) for ids in prompts]


def llama_cpp(folder: Path, prompts: Rows) -> Timed:
    """llama-server on loopback, with 16-bit weights. It must be built for this CPU, or it converts them in software."""
    run(python(ROOT / "to_gguf.py", folder, "--type f16 --skip-check"))
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]

    def ask(path: str, **body: Any) -> Any:
        with DIRECT.open(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode() if body else None) as reply:
            return json.load(reply)

    def seconds() -> float:
        fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    flags = f"--host 127.0.0.1 --port {port} --threads 1 --parallel {SLOTS} --ctx-size {512 * SLOTS} --device none"
    command = words("llama-server -m", next(folder.glob("gguf/*.gguf")), flags, "--fit off --kv-unified -fa off")
    with Background(command, folder / "server.log") as server, ThreadPoolExecutor(SLOTS) as threads:
        while server.running:
            with suppress(OSError):
                ask("health")
                began, complete = seconds(), partial(ask, "completion", n_predict=TOKENS, temperature=0, top_k=1)
                break
            time.sleep(0.2)
        else:
            server.fail()
        replies = list(threads.map(lambda ids: complete(prompt=ids, return_tokens=True)["tokens"], prompts))
        return seconds() - began, replies


def mixed_prompts(options: Options, tokenizer: Any) -> Rows:
    records = read_json(options.file("alpaca_en_demo.json"))[: 6 if options.toy else PROMPTS]
    questions = [f"{record['instruction']}\n{record['input']}".strip() for record in records]
    chats = [inputs.chat(question, "", SYSTEM)["messages"][:-1] for question in questions]
    return sorted(tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False), key=len)


def sampling(options: Options) -> None:
    torch.set_num_threads(1)
    source = inputs.model(options, inputs.SMOL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    folder = inputs.copy_model(source, options.work / "model", tokenizer)
    lm, end = transformers.AutoModelForCausalLM.from_pretrained(folder), tokenizer.eos_token_id
    prompts, cases = mixed_prompts(options, tokenizer), options.pick(dict.fromkeys(("one", "many", "others")))
    middle, sampler = len(prompts) // 2, partial(ours, lm, end)
    sampler(prompts[:1])  # the first pass reads the weights from the disk
    print(f"{len(prompts)} prompts of {len(prompts[0])} to {len(prompts[-1])} tokens")

    if "one" in cases:
        sides = sampler, partial(generate, lm, end, 1)
        rounds = [[timed(side, [prompts[middle + n]]) for side in sides] for n in range(options.repeats(5))]
        speed = ratio([theirs[0] for _, theirs in rounds], [mine[0] for mine, _ in rounds])
        same = sum(mine[1] == theirs[1] for mine, theirs in rounds)
        table(["one prompt: our speed / generate's", "same answers"], [[speed, f"{same} of {len(rounds)}"]])

    if "many" in cases:
        sizes = map(int, options.sides or BATCH_SIZES)
        compare(
            sampler, prompts, {f"generate, {n} at a time": partial(timed, partial(generate, lm, end, n)) for n in sizes}
        )
    if "others" in cases:  # on a CPU, generate_batch slows down greatly as its batch grows
        others = {"llama.cpp, f16": partial(llama_cpp, folder)} if shutil.which("llama-server") else {}
        compare(sampler, prompts[5::10], others | {"generate_batch": partial(timed, partial(generate_batch, lm, end))})


def compare(sampler: Callable[[Rows], Rows], prompts: Rows, sides: dict[str, Any]) -> None:
    seconds, replies = timed(sampler, prompts)
    header = [f"{len(prompts)} prompts", "CPU seconds", "new tokens", "our speed / its", "answers equal to ours"]
    table(header, [["hometrain", f"{seconds:.1f}", sum(map(len, replies))]])
    for name, side in sides.items():
        took, its = side(prompts)
        same = sum(mine == theirs for mine, theirs in zip(replies, its, strict=True))
        print(f"| {name} | {took:.1f} | {sum(map(len, its))} | {took / seconds:.2f} | {same} |", flush=True)
