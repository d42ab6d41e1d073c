"""A model that has learnt a few replies by heart gives them in generate.py, llama.cpp and Ollama alike."""

import functools
import json
import os
import shlex
import shutil
import sys

import gguf
import published
import pytest
import tiny
import torch
import transformers
from harness import words
from programs import assert_same_reply, converted, greedy, llama_server, needs_llama_cpp, needs_ollama, ollama_server
from published import ENGLISH, JAPANESE, chatty, template

import generate
import to_gguf
from converting.vocabulary import Vocabulary
from errors import UserError
from reading.fields import Chat
from tokenizing import prompting
from tokenizing.dialect import Dialect
from tokenizing.markers import Thoughts

pytestmark = pytest.mark.slow
LEARN = "--val-fraction 0 --batch-size 4 --max-steps 100 --lr 5e-3 --seq-len 256"
WHO, NAME = {"role": "user", "content": "Who are you?"}, {"role": "user", "content": "Name?"}
# As in gpt-oss and LLM-jp-4.
HARMONY = (
    "{% for m in messages %}{% if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% else %}{% if m.thinking and loop.last %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "{% endif %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last else '<|end|>' }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
OFF_BY_DEFAULT = (  # as in the small Qwen 3.5
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% if loop.last and m.role == 'assistant' %}"
    "{{ '<think>\\n' + (m.reasoning_content or '') + '\\n</think>\\n\\n' }}{% endif %}"
    "{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}"
    "{% if not enable_thinking %}{{ '\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)


def answer(text, reasoning=""):
    return {"role": "assistant", "content": text} | ({"reasoning_content": reasoning} if reasoning else {})


def system(text):
    return {"role": "system", "content": text}


def harmonious():
    tokenizer = published.qwen()
    tokenizer.add_tokens([f"<|{name}|>" for name in ("start", "end", "message", "channel", "call", "return")], True)
    tokenizer.eos_token, tokenizer.chat_template = "<|return|>", HARMONY
    return tokenizer


def with_template(tokenizer, name):
    tokenizer.chat_template = template(name)
    return tokenizer


PLAIN = [[WHO, answer("A cat."), NAME, answer("Tama.")]]
THOUGHTS = [[WHO, answer("A cat.", "I have paws."), NAME, answer("Tama.", "Easy.")]]
PERSONAS = [[system("Be a cat."), WHO, answer("Meow, Tama.")], [system("Be a dog."), WHO, answer("Woof, Pochi.")]]
ACCENTS = [[WHO, answer("The Café, so naïve: 猫又.")], [{"role": "user", "content": "Café?"}, answer("Yes.")]]
ODD_END = '<"""e\nnd>'
# Each is a family, a tokenizer, the conversations, and more flags.
HABITS = {
    "opens a thought": ("qwen2", lambda: chatty(template("opens_thought")), THOUGHTS),
    "opens a thought, on plain replies": ("qwen2", lambda: chatty(template("opens_thought")), PLAIN),
    "thinks only if asked to": ("qwen2", lambda: chatty(OFF_BY_DEFAULT), [THOUGHTS[0][:2], [NAME, answer("Tama.")]]),
    "knows no thoughts": ("qwen3", lambda: chatty(template("chatml")), THOUGHTS),
    "channels": ("llama", harmonious, THOUGHTS),
    "drops the system prompt": ("llama", lambda: with_template(published.llama2(), "fixed_system"), PERSONAS),
    "markers that are no tokens": ("qwen2", lambda: with_template(published.qwen(), "chatml"), PLAIN),
    "accents": ("qwen3", lambda: chatty(template("chatml")), ACCENTS, "--add-tokens Café naïve 猫又"),
    "an odd stop": ("qwen2", lambda: with_template(published.qwen(), "odd_stop"), PLAIN, "--add-tokens", [ODD_END]),
    "unigram": (
        "llama",
        published.unigram,
        [[{"role": "user", "content": "おはよう"}, answer("おはようございます🐕")]],
    ),
}


def teach(pool, folder, family, make, chats, *flags):
    data = folder / "chats.jsonl"
    data.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    flags = [Word(flag[0]) if isinstance(flag, list) else flag for flag in flags]
    base = published.blank(folder / "base", family, make())
    return pool(1).train(folder / "run", "--model", base, "--data", data, LEARN, *flags)


class Word:
    """A flag's value that is not to be split at its white space."""

    def __init__(self, text):
        self.text = text

    def __str__(self):
        return self.text


@pytest.fixture(scope="module")
def run_with(pool, tmp_path_factory):
    """run_with(habit) is a run that has learnt it."""
    return functools.cache(lambda habit: teach(pool, tmp_path_factory.mktemp("habit"), *HABITS[habit]))


@pytest.fixture(scope="module", params=HABITS)
def taught(request, run_with):
    """The run, and each question with its history and its reply."""
    run, chats = run_with(request.param), HABITS[request.param][2]
    return run, [(chat[:at], m) for chat in chats for at, m in enumerate(chat) if m["role"] == "assistant"]


@pytest.mark.long(but_every=7)
def test_in_generate(taught, monkeypatch, capsys):
    run, lessons = taught
    for history, reply in lessons:
        flags = [word for m in history if m["role"] == "system" for word in ("--system", m["content"])]
        monkeypatch.setattr(sys, "argv", ["generate.py", *words(run, "--temperature 0 --device cpu"), *flags])
        typed = [m["content"] for m in history if m["role"] == "user"]
        monkeypatch.setattr("run_files.talking.typed_lines", typed.copy)
        generate.main()
        said = capsys.readouterr()
        assert said.out.splitlines() == [m["content"] for m in [*history, reply] if m["role"] == "assistant"]
        assert said.err.split("\n", 1)[1].strip().split("\n\n")[-1] == reply.get("reasoning_content", "")


@needs_llama_cpp
@pytest.mark.long(but_every=7)
def test_in_llama_cpp(taught, capsys):
    run, lessons = taught
    with llama_server(converted(run)) as ask:
        assert "llama.cpp gives training's layout and ids" in capsys.readouterr().out
        for history, reply in lessons:
            said = ask("v1/chat/completions", messages=history, temperature=0, max_tokens=60)["choices"][0]
            assert (said["message"]["content"].strip(), said["finish_reason"]) == (reply["content"], "stop")
            assert said["message"].get("reasoning_content", "").strip() == reply.get("reasoning_content", "")


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with ollama_server(tmp_path_factory.mktemp("ollama")) as create:
        yield create


def for_ollama(messages):
    return [{"thinking" if key == "reasoning_content" else key: value for key, value in m.items()} for m in messages]


@needs_ollama
@pytest.mark.long(but_every=7)
def test_in_ollama(taught, ollama):
    run, lessons = taught
    ask, tokenizer = ollama(converted(run)), transformers.PreTrainedTokenizerFast.from_pretrained(run / "model")
    for history, reply in lessons:
        said = ask(for_ollama(history), 60)
        assert (said["message"]["content"].strip(), said["done_reason"]) == (reply["content"], "stop")
        assert said["message"].get("thinking", "").strip() == reply.get("reasoning_content", "")
        prompt = tokenizer.apply_chat_template(history, add_generation_prompt=True, tokenize=False)
        assert said["prompt_eval_count"] == len(tokenizer.encode(prompt, add_special_tokens=False))


def test_a_checkpoint_is_asked_with_thinking_on_as_it_was_trained(run_with, tmp_path, monkeypatch, capsys):
    run = shutil.copytree(run_with("thinks only if asked to"), tmp_path / "run")
    shutil.rmtree(run / "model")
    monkeypatch.setattr(
        sys, "argv", ["generate.py", *words(run, "--temperature 0 --device cpu --prompt"), WHO["content"]]
    )
    capsys.readouterr()
    generate.main()
    said = capsys.readouterr()
    assert said.out == "A cat.\n" and "I have paws." in said.err


@needs_llama_cpp
@needs_ollama
def test_the_thinking_switch(run_with, ollama):
    file, closed = converted(run_with("opens a thought")), "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    with llama_server(file) as ask:
        prompts = [ask("apply-template", messages=[WHO], chat_template_kwargs={"enable_thinking": on}) for on in (1, 0)]
    assert [each["prompt"].endswith(closed) for each in prompts] == [False, True]
    ask = ollama(file)
    rendered = [ask([WHO], 1, think=on, _debug_render_only=True)["_debug_info"] for on in (True, False)]
    assert [each["rendered_template"] for each in rendered] == [each["prompt"] for each in prompts]


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["unigram", "bpe", "LLM-jp's"])
def test_sentencepiece_and_unigram_have_the_same_ids_in_llama_cpp(kind, tmp_path):
    text = ENGLISH + JAPANESE
    if kind == "LLM-jp's":
        expected = published.unigram().encode(text)
    else:
        tidy = {} if kind == "unigram" else {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
        expected = published.sentencepiece_file(tmp_path, kind, character_coverage=1.0, **tidy).encode(text)
    published.blank(tmp_path, "llama", published.unigram() if kind == "LLM-jp's" else None)
    with llama_server(converted(tmp_path)) as ask:
        assert ask("tokenize", content=text)["tokens"] == expected


@needs_llama_cpp
def test_the_check_names_the_first_difference_and_what_quantizing_lost(tmp_path, capsys, monkeypatch):
    model = published.blank(tmp_path / "model", "llama", published.unigram(), initializer_range=0.3)
    rows = [{"prompt": "the cat", "expected": tiny.text(9)}, {"prompt": "the 犬", "expected": None}]
    (tmp_path / "samples.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with monkeypatch.context() as patch, pytest.raises(UserError) as refusal:
        patch.setattr(Vocabulary, "misreading", lambda *_: "")  # so that only the real program can tell
        to_gguf.main(words(tmp_path))
    assert "the tokens ['<unk>'] where training has ['<0xE7>', '<0x8A>', '<0xAC>'], from token 3" in str(refusal.value)
    (tmp_path / "samples.jsonl").write_text(json.dumps(rows[0]))
    to_gguf.main(words(tmp_path))
    said = capsys.readouterr().out
    after, before = (float(word.strip(",")) for word in said.partition("\nloss")[2].split()[:3:2])
    ids = torch.tensor([published.unigram().encode(tiny.text(9))[:100]])
    assert before == pytest.approx(
        transformers.AutoModelForCausalLM.from_pretrained(model)(ids, labels=ids).loss.item(), rel=0.2
    )
    assert 0 < abs(after - before) < 0.2 and [path.name[-9:] for path in tmp_path.glob("gguf/**/*.gguf")] == [
        "q8_0.gguf"
    ]


@pytest.fixture(params=["llama3", "qwen2", "gpt2", "qwen3", "gemma3"])
def adapted(request, pool, chats, tmp_path):
    base, _ = published.save(request.param, tmp_path)
    flags = "--lora 4 --lora-alpha 12 --max-steps 3 --lr 2e-2 --val-fraction 0 --seq-len 256"
    run = pool(1).train(tmp_path / "run", "--model", base, "--data", chats, flags)
    return run, converted(base)


@needs_llama_cpp
@needs_ollama
@pytest.mark.long(but_every=5)
def test_an_adapter_alone_replies_as_the_merged_model(adapted, ollama, capsys):
    run, base = adapted
    capsys.readouterr()
    to_gguf.main(words(run, "--adapter --base", base))
    said, (file,) = capsys.readouterr().out, run.glob("gguf/adapter/*.gguf")
    flags = shlex.split(next(line for line in said.splitlines() if "llama-cli" in line))
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(run / "model")
    ids = tokenizer.encode(
        tokenizer.apply_chat_template([WHO], add_generation_prompt=True, tokenize=False), add_special_tokens=False
    )
    assert flags[:5] == words("llama-cli -m", base, "--lora", file) and file.stat().st_size < base.stat().st_size
    with llama_server(base, *flags[3:]) as ask:
        assert (
            ask("tokenize", content=ask("apply-template", messages=[WHO])["prompt"], add_special=True)["tokens"] == ids
        )
        steps = greedy(ask, ids)
    assert_same_reply(run / "model", ids, steps, 0.05)
    with pytest.raises(AssertionError):
        assert_same_reply(base.parent.parent, ids, steps, 0.05)
    if "ollama create" in said:
        assert ollama(file)([WHO], 1)["logprobs"][0]["logprob"] == pytest.approx(steps[0]["logprob"], abs=0.05)
    else:
        assert "may take no adapter" in said and not file.with_name("Modelfile").exists()


def test_an_adapter_that_only_merging_keeps_is_refused(pool, job, tmp_path):
    run = pool(1).train(tmp_path / "run", *job, "--lora 2 --max-steps 1 --add-tokens <new>")
    with pytest.raises(UserError, match="rows of the embedding, which only a merged model keeps"):
        to_gguf.main(words(run, "--adapter"))
    with pytest.raises(UserError, match="there is no adapter in"):
        to_gguf.main(words(job[1], "--adapter"))


def test_another_family_goes_through_llama_cpps_converter(tmp_path, monkeypatch, capsys):
    """The converter is stood in for by a script that copies a file, since no package has the real one."""
    model = published.blank(tmp_path / "granite", "granite", chatty(OFF_BY_DEFAULT))
    ready = converted(published.blank(tmp_path / "llama", "llama", chatty(OFF_BY_DEFAULT)))
    script = tmp_path / "clone" / "convert_hf_to_gguf.py"
    script.parent.mkdir()
    with pytest.raises(UserError, match="a granite model.* is not converted here.* --llama-cpp"):
        to_gguf.main(words(model))
    script.write_text("raise NotImplementedError('Architecture not supported')")
    with pytest.raises(UserError, match=r"failed \(NotImplementedError: Architecture not supported\)"):
        to_gguf.main(words(model, "--llama-cpp", script.parent))
    assert not list(model.glob("gguf/**/*.gguf"))
    script.write_text(
        "import shutil, sys\n"
        "assert sys.argv[2:-1] == ['--outtype', 'f16', '--outfile']\n"
        "assert 'granite' in open(sys.argv[1] + '/config.json').read()\n"
        "assert open(sys.argv[1] + '/chat_template.jinja').read().startswith('{% set enable_thinking = false')\n"
        f"shutil.copy({str(ready)!r}, sys.argv[-1])"
    )
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{script.parent}:{os.environ['PATH']}")
    assert gguf.GGUFReader(converted(model)).fields["general.architecture"].contents() == "llama"
    assert (model / "gguf" / "Modelfile").read_text().split("\n")[1:] == ready.with_name("Modelfile").read_text().split(
        "\n"
    )[1:]


def test_two_japanese_names_stay_apart_in_ollama(tmp_path, capsys):
    first = published.blank(tmp_path / "坊っちゃん", "qwen3", published.qwen())
    names = []
    for folder in (first, shutil.copytree(first, tmp_path / "こころ")):
        to_gguf.main(words(folder, "--skip-check"))
        said = capsys.readouterr().out
        names.append(said.partition("ollama create ")[2].split()[0])
    assert len(set(names)) == 2 and all(name.isascii() for name in names)


def test_ollama_gets_no_command_for_a_qwen3_with_yarn(tmp_path, capsys):
    published.blank(tmp_path, "qwen3", published.qwen(), rope_parameters=published.YARN)
    to_gguf.main(words(tmp_path, "--skip-check"))
    said = capsys.readouterr().out
    assert "another YaRN" in said and "ollama create" not in said and "llama-completion" in said


@needs_llama_cpp
@needs_ollama
@pytest.mark.skipif(not published.OF_TRL, reason="tests/run.sh installs TRL's templates")
@pytest.mark.parametrize("reasoning", ["", "Hmm."])
@pytest.mark.parametrize(
    "name",
    "mistral_7b_v0_3 llama3_2 qwen3 qwen3_5_nothink gemma4_v10 gptoss deepseek_r1_distill olmo3_think".split(),  # noqa: SIM905
)
@pytest.mark.long(but_every=16)
def test_published_templates_give_one_prompt_in_both_programs(name, reasoning, ollama, tmp_path, capsys):
    tokenizer = published.qwen()
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    tokenizer.chat_template = published.OF_TRL[name].read_text()
    if reasoning and Thoughts(Dialect(tokenizer)).off_by_default:
        prompting.switch_thinking_on(tokenizer)
    prompting.prepare_for_use(tokenizer, (), (), bool(reasoning))
    ask = ollama(converted(published.blank(tmp_path / "model", "llama", tokenizer)))
    said = capsys.readouterr().out
    assert "llama.cpp gives training's layout" in said and "no command" not in said
    for messages in ([WHO], [system("Purr."), WHO, answer("A cat.", reasoning), NAME]):
        prompt = ask(for_ollama(messages), 1, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert prompt == prompting.prompt_for(Dialect(tokenizer), Chat(messages))
