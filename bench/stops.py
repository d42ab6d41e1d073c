"""A base model learns a chat template under LoRA: how many of 20 sampled replies then stop at the end of the turn."""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers
from common import TRAIN, run, table, torchrun

BASE = "HuggingFaceTB/SmolLM2-135M"
FLAGS = f"--model {BASE} --tokenizer {BASE}-Instruct --lora 16 --max-steps 40 --val-fraction 0"
QUESTIONS = ["Who are you?", "What is your name?", "Are you a human?", "Who made you?", "Have a nice day!"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="conversations with short replies")
    with tempfile.TemporaryDirectory() as folder:
        print(run(torchrun(1, TRAIN, FLAGS, "--data", parser.parse_args().data, "--out", Path(folder))))
        lm = transformers.AutoModelForCausalLM.from_pretrained(Path(folder, "model"))
        tokenizer = transformers.AutoTokenizer.from_pretrained(Path(folder, "model"))
    end, rows = tokenizer.convert_tokens_to_ids("<|im_end|>"), []
    torch.manual_seed(0)
    for question in QUESTIONS:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        sampling = {"do_sample": True, "temperature": 0.7, "top_p": 0.95, "num_return_sequences": 4}  # generate.py's
        replies = lm.generate(**prompt, **sampling, max_new_tokens=100, pad_token_id=0)[:, prompt.input_ids.shape[1] :]
        rows.append([question, int((replies == end).any(1).sum()), repr(tokenizer.decode(replies[0])[:100])])
    table(["question", "of 4 that stop", "the first"], rows)


if __name__ == "__main__":
    main()
