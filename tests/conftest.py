import collections
import functools
import gc
import itertools
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

# Before the libraries read them. The ranks inherit these.
CACHE = tempfile.TemporaryDirectory(prefix="hometrain-tests-")
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
os.environ |= {"HOMETRAIN_CACHE": CACHE.name, "HF_DATASETS_CACHE": f"{CACHE.name}/datasets"}
os.environ |= {"OMP_NUM_THREADS": "1"}  # two tests run at once
os.environ |= {"TORCH_FR_BUFFER_SIZE": "2000", "HF_MODULES_CACHE": f"{CACHE.name}/modules"}
STARTUP = os.path.join(os.path.dirname(__file__), "startup")
os.environ |= {"PYTHONPATH": os.pathsep.join(filter(None, [STARTUP, os.environ.get("PYTHONPATH")]))}
signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's background job, and all that it starts, ignore it
sys.path.extend(map(str, Path(__file__).parent.glob("*/")))  # tests borrow helpers from tests in other folders

import pytest  # noqa: E402
import tiny  # noqa: E402
import torch  # noqa: E402
import warm  # noqa: E402
from harness import LAUNCH, Pool, Process, Refused  # noqa: E402
from packaging.version import Version  # noqa: E402

from errors import UserError  # noqa: E402

pytest.register_assert_rewrite("every_feature")
EXTRAS = "peft bitsandbytes opacus cryptography datasets tensorboard openpyxl"
EXTRAS += " accelerate scipy sklearn"  # which come with those, or need them


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out what is marked slow, or starts whole commands")
    parser.addoption("--all", action="store_true", help="also run what is marked long, as CI does")


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would end on the files with the fewest tests, which are slow ones


def slow_files_first(items):
    """So that the workers end on quick files, and together. The weights are rough seconds."""
    seconds = collections.Counter()
    for item in items:
        names = item.fixturenames
        seconds[item.path] += 0.05 + 2 * ("pool" in names) + 5 * ("start" in names)
        seconds[item.path] += 3 * bool(item.get_closest_marker("long"))
    items.sort(key=lambda item: (-seconds[item.path], item.path))


def pytest_collection_modifyitems(config, items):
    cases = collections.defaultdict(itertools.count)
    numbers = {item: next(cases[item.function]) for item in items}

    def is_long(item):
        strides = [mark.kwargs.get("but_every") for mark in item.iter_markers("long")]
        return any(not stride or numbers[item] % stride for stride in strides)

    def is_left_out(item):
        if is_long(item) and not config.getoption("--all"):
            return True
        return config.getoption("--quick") and (item.get_closest_marker("slow") or "start" in item.fixturenames)

    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = itertools.filterfalse(is_left_out, items)
    if hasattr(config, "workerinput"):
        slow_files_first(items)


def pytest_runtest_setup():
    gc.collect()
    gc.freeze()  # loading a model ends on a gc.collect(), which would walk through all of torch and all the tests


def tell_gpu_report(test, result):
    """As it goes, since bench/gpu.py may have to end us."""
    if path := os.environ.get("HOMETRAIN_TEST_LIST"):
        with open(path, "a") as file:
            print(json.dumps([test.nodeid.partition("::")[2], result]), file=file)


def pytest_collection_finish(session):
    for item in session.items:
        tell_gpu_report(item, "not reached")


def pytest_runtest_logreport(report):
    if report.failed:
        said = [line[1:].strip() for line in report.longreprtext.splitlines() if line.startswith("E ")]
        tell_gpu_report(report, f"failed: {' '.join(said)[-300:]}")
    elif report.skipped or report.when == "call":
        tell_gpu_report(report, report.outcome)


@pytest.fixture(scope="session")
def pool(tmp_path_factory, pytestconfig):
    """pool(3) is three real ranks."""
    pools = {}

    def get(size, flags="--device cpu", kind=Pool):
        if size > 2 and pytestconfig.getoption("--quick"):
            pytest.skip("--quick starts two ranks at most")
        key = size, flags, kind
        if key not in pools or pools[key].process.popen.poll() is not None:
            server = None if torch.cuda.is_available() else warm.server_for_pools()
            pools[key] = kind(size, tmp_path_factory.mktemp("pool"), flags, server)
        return pools[key]

    yield get
    for item in pools.values():
        item.process.kill()


@pytest.fixture
def start(tmp_path):
    """Start a command as for a user who has installed no extra, and end it with the test.

    A Python command is forked (see warm.py), unless `cold` asks for a new interpreter. CUDA survives no fork.
    With an empty HIDDEN_PACKAGES in `env`, it has the extras.
    """
    started, numbers = [], itertools.count()

    def run(command, env=None, cold=False, **options):
        if not cold and command[0] == sys.executable and not torch.cuda.is_available():
            hidden = (env or {}).get("HIDDEN_PACKAGES", EXTRAS)
            options["server"] = (
                warm.open_server(os.environ | {"HIDDEN_PACKAGES": EXTRAS}) if hidden else warm.server_for_pools()
            )
            if any(Path(word).name == LAUNCH.name for word in command):  # it sets this before it would import torch
                env = {"TORCH_CPP_LOG_LEVEL": "ERROR"} | (env or {})
        env = {"HIDDEN_PACKAGES": EXTRAS} | (env or {})
        started.append(Process(command, tmp_path / f"log-{next(numbers)}", env, **options))
        return started[-1]

    yield run
    for process in started:
        process.kill()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """model("llama") is the folder of a tiny one."""
    return functools.cache(lambda family, **changes: tiny.save(family, tmp_path_factory.mktemp(family), **changes))


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text(tiny.text(45))
    return path


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "chats.jsonl"
    path.write_text("".join(json.dumps(chat) + "\n" for chat in tiny.chats(40)))
    return path


@pytest.fixture
def job(model, text):
    """The flags of a small run. Later flags override them."""
    return (
        "--model",
        model("gpt2"),
        "--data",
        text,
        "--seq-len 16 --batch-size 6 --lr 1e-3 --shares equal --device cpu",
    )


@pytest.fixture
def short(text):
    """short(folder) gives the flags of three steps on that model. See reference.short_run."""
    return lambda folder: (
        *("--model", folder, "--data", text, "--device cpu --shares equal --val-fraction 0"),
        "--seq-len 16 --batch-size 6 --micro-batch-size 2 --lr 1e-2 --max-steps 3 --warmup-steps 1",
    )


@pytest.fixture
def large(model, tmp_path):
    """The config of a 1.2B model, and no weights for a dry run to load."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 18, "num_attention_heads": 16}
    config = tiny.transformers.AutoConfig.from_pretrained(model("llama"))
    config.update(sizes | {"head_dim": 128, "num_key_value_heads": 16, "max_position_embeddings": 256})
    config.save_pretrained(tmp_path / "large")
    return ("--model", tmp_path / "large", "--tokenizer", model("llama"), "--seq-len 256")


# What the oldest libraries that we accept cannot do. hometrain must then refuse with these words, and do nothing wrong.
REFUSED_BY_OLD_LIBRARIES = {
    "cannot shard 4-bit weights": torch.__version__ < "2.12",
    "into other ids than SentencePiece gives": Version(tiny.transformers.__version__) < Version("5.27"),
}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except (Refused, UserError) as refusal:
        if any(is_old and words in str(refusal) for words, is_old in REFUSED_BY_OLD_LIBRARIES.items()):
            pytest.skip(str(refusal))
        raise
