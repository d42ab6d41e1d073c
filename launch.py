"""Find the GPUs and any other PCs, test their link, run torchrun, and end on the cause if it fails."""

import argparse
import gc
import logging
import os
import runpy
import signal
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import nullcontext
from pathlib import Path

import config
from config import Config
from errors import RESUME, UserError, first_line, import_extra
from flags import checks, command_line, flag_file, run_flags
from flags.arguments import number
from joining.code import MOST_PCS, Code
from planning import corpora
from system import console, launcher, network
from system.launcher import Mark
from system.shares import fixed_shares

HERE = Path(__file__).resolve().parent
LINK_SECONDS = 60
ELASTIC_TIMEOUT = 30  # the default --timeout where PCs come and go: a power cut is silence, too
CODE = "HOMETRAIN_JOIN"  # a variable that stands for --join
OF_PC_0 = ("--nnodes", "--node-rank", "--master-addr", "--master-port", "--max-restarts", "--resume", "--overwrite")
PARENT = os.getppid()


def count_or_range(text: str) -> int | tuple[int, int]:
    least, colon, most = text.partition(":")
    return (config.COUNT(least), config.COUNT(most)) if colon else int(config.COUNT(text))


def add_flags(parser: config.Parser) -> config.Parser:
    add = parser.add_argument_group("launching").add_argument
    port = number(int, "a port from 1 to 65535", lambda x: 0 < x < 2**16)
    add("--nproc-per-node", type=config.COUNT, metavar="N", help="ranks on this PC (default: its GPUs, or 2 on CPUs)")
    add("--nnodes", type=count_or_range, default=1, metavar="N|MIN:MAX", help="how many PCs take part (default: 1)")
    add("--join", metavar="CODE", help="take part in another PC's run, by the code that it shows (default: off)")
    add(
        "--node-rank",
        type=config.WHOLE,
        metavar="R",
        help="with --trusted-network, this PC's number, in place of a code (default: PC 0 gives out the numbers)",
    )
    add(
        "--master-addr",
        default=os.environ.get("MASTER_ADDR"),
        metavar="A",
        help="the address at which the other PCs reach PC 0 (default: its address on the LAN)",
    )
    add(
        "--master-port",
        type=port,
        default=os.environ.get("MASTER_PORT"),
        metavar="PORT",
        help="where the ranks meet (default: a free one, or 29500 with several PCs)",
    )
    add("--max-restarts", type=config.WHOLE, default=0, metavar="N", help="after a rank dies (default: 0)")
    parser.advanced |= {"nnodes", "join", "node_rank", "master_addr", "master_port", "max_restarts"}
    return parser


def parse(argv: list[str]) -> tuple[argparse.Namespace, Config, list[str]]:
    """The launcher's own flags, and the others as a Config and as words. With --join, PC 0 will complete those."""
    argv = flag_file.expand(argv, add_flags(config.make_parser()))
    add_flags(config.make_parser()).parse_args(argv)  # for --help, and for mistakes in either kind of flag
    own, rest = add_flags(config.Parser(allow_abbrev=False)).parse_known_args(argv)
    checks.check_limits(vars(own))
    own.least, own.nnodes = own.nnodes if isinstance(own.nnodes, tuple) else (None, own.nnodes)
    if own.join is not None:
        if typed := [flag for word in argv if (flag := word.partition("=")[0]) in OF_PC_0]:
            raise UserError(f"with --join, PC 0 decides {', '.join(typed)}; drop that here")
        return own, Config(), rest
    if own.least:
        rest = ["--timeout", str(ELASTIC_TIMEOUT), *rest]
    cfg = config.parse(rest)
    if (own.node_rank or 0) >= own.nnodes:
        raise UserError(f"--node-rank counts from 0, so it must be below --nnodes {own.nnodes}")
    if (own.least or own.nnodes > 1) and not launcher.has_agent():
        check_several_pcs(own, cfg)
    elif own.nnodes == 1:
        own.master_addr = network.LOOPBACK
    return own, cfg, rest


def check_several_pcs(own: argparse.Namespace, cfg: Config) -> None:
    has_code, in_a_range = own.node_rank is None, "--nnodes MIN:MAX"
    # fmt: off
    for wrong, message in [
        (not has_code and not cfg.trusted_network, f"with --node-rank, {command_line.OPEN_NETWORK}"),
        (own.node_rank and not own.master_addr, "with --node-rank, give PC 0's address as --master-addr"),
        (has_code and not own.least and own.nnodes > MOST_PCS, f"a code is for {MOST_PCS} PCs at most; lower --nnodes"),
        (has_code and (cfg.eval_only or cfg.cards), "--eval-only and --cards invite no other PC; drop --nnodes"),
        ((own.master_port or 0) + own.nnodes > 2**16, "PC N listens on --master-port plus N; lower it"),
        (own.least and (not own.least <= own.nnodes <= MOST_PCS or own.nnodes == 1),
         f"{in_a_range} needs MIN at most MAX, and MAX from 2 to {MOST_PCS}"),
        (own.least and own.max_restarts, f"{in_a_range} restarts by itself; drop --max-restarts"),
        (own.least and cfg.overwrite,
         f"{in_a_range} would delete the run whenever PC 0 came back; drop --overwrite, and choose another --out"),
        (own.least and (cfg.dry_run or cfg.eval_only),
         f"{in_a_range} is for training; to plan or to score, give one number of PCs"),
        (own.least and fixed_shares(cfg.shares),
         f"{in_a_range} changes the number of ranks; give --shares auto or equal"),
        (own.least and cfg.technique == "federated" and cfg.early_stop,
         f"{in_a_range} changes which clients are measured; drop --early-stop"),
        (own.least and cfg.technique == "federated" and not cfg.max_steps,
         f"{in_a_range} needs --max-steps, since an epoch depends on the clients that are here"),
    ]:
        # fmt: on
        if wrong:
            raise UserError(message)


def count_ranks(cfg: Config, asked: int | None) -> tuple[int, int]:
    """The ranks to start, and the GPUs they have. torch applies CUDA_VISIBLE_DEVICES."""
    import torch

    from system import hardware

    gpus = hardware.count_cards(cfg.device)
    apple = cfg.device in ("auto", "mps") and torch.backends.mps.is_available()
    ranks = asked or gpus or (1 if apple else 2)
    for index in range(min(gpus, ranks)):
        hardware.refuse_unsupported_card(index)
    return ranks, gpus


def ready_the_cards(cfg: Config, asked: int | None) -> tuple[int, list[str]]:
    """Find a way for this PC's cards to talk, and set its variables. Returns the ranks, and any flags that it needs."""
    ranks, gpus = count_ranks(cfg, asked)
    if not gpus:
        # glibc's caches of small blocks keep the space between freed tensors from merging, and the heap grows.
        os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0")
    if 1 < ranks <= gpus and cfg.backend == "auto":
        from system import link

        variables, backend = link.find_working([sys.executable, link.__file__], ranks, min(LINK_SECONDS, cfg.timeout))
        os.environ.update(variables)
        return ranks, ["--backend=gloo"] * (backend == "gloo")
    return ranks, []


def run_torchrun(arguments: list[str], folder: Path) -> tuple[BaseException | None, int]:
    """Run torchrun. Returns what it raised, and the signal that stopped the run, if any.

    It runs in a thread, where it leaves signals to us. It would kill the workers 30 s after one; we
    leave a file that they watch for, and they take as long as their save needs.
    """
    from torch.distributed import run

    received: list[int] = []

    def stop(number: int, frame: object) -> None:
        again = number == signal.SIGINT and bool(received)
        received.append(number)
        (folder / Mark.STOP).touch()
        if again or not (folder / Mark.STARTED).exists():
            raise SystemExit(128 + number)  # the workers notice that we are gone

    def work() -> None:
        try:
            run.run(run.parse_args(arguments))
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_result(error)

    launcher.on_stop_signals(stop)
    outcome: Future[BaseException | None] = Future()
    logging.disable(logging.CRITICAL)
    threading.Thread(target=work, daemon=True).start()
    while not outcome.done():
        if launcher.has_agent() and os.getppid() != PARENT:
            raise SystemExit(1)  # the agent was killed
        time.sleep(0.1)
    return outcome.result(), received[0] if received else 0


def cause(error: BaseException, folder: Path) -> str:
    said, failures = launcher.last_error(folder), getattr(error, "failures", {})
    killed = {rank: -failure.exitcode for rank, failure in failures.items() if failure.exitcode < 0}
    killed = {rank: number for rank, number in killed.items() if number != signal.SIGTERM}  # that was torchrun
    if said and not (killed and (folder / Mark.LOST).exists()):
        return said
    for rank, sent in killed.items():
        launcher.mark(Mark.CRASHED)
        if sent == signal.SIGKILL:
            return (
                f"rank {rank} was killed (SIGKILL), most likely because this PC ran out of memory (see dmesg); "
                f"close other programs, or lower --micro-batch-size or --nproc-per-node, and {RESUME}"
            )
        return f"rank {rank} crashed with {signal.Signals(sent).name}; {RESUME}"
    if failures:
        return f"rank {min(failures)} ended with status {failures[min(failures)].exitcode}; its own message is above"
    return f"torchrun could not start the ranks ({first_line(error)})"


def launch(argv: list[str]) -> int:
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # we explain failures ourselves; read as torch is imported
    hidden = os.environ.pop(CODE, None)
    own, cfg, flags = parse([*argv, f"--join={hidden}"] if hidden else argv)
    launcher.note_own_flags(argv)
    if launcher.has_agent():  # which has started us for one team, and has seen to the cards
        return run_ranks(own, cfg, own.nproc_per_node, flags)
    if own.join is not None and not hidden:  # every user of this PC can read a command line, so the code leaves it
        Code.read(own.join)
        flags += [f"--nproc-per-node={own.nproc_per_node}"] * bool(own.nproc_per_node)
        os.execve(sys.executable, [sys.executable, __file__, *flags], os.environ | {CODE: own.join})
    if hidden or own.nnodes > 1:
        return run_agent(own, cfg, flags)
    if cfg.resume and cfg.low_bandwidth:  # each rank is a worker, so their number sets the result
        own.nproc_per_node = own.nproc_per_node or run_flags.recorded_ranks(cfg.folder)
    corpora.check_early(cfg)
    if cfg.cards:
        return plan_here(flags)
    ranks, more = ready_the_cards(cfg, own.nproc_per_node)
    return run_ranks(own, cfg, ranks, [*flags, *more])


def run_ranks(own: argparse.Namespace, cfg: Config, ranks: int, flags: list[str]) -> int:
    store = None if own.node_rank else network.store_on(own.master_addr, own.master_port or 0)
    with nullcontext() if launcher.has_agent() else launcher.new_folder():  # the agent has made one
        folder = Path(os.environ[launcher.FOLDER])
        arguments = [
            *(f"--nproc-per-node={ranks}", f"--nnodes={own.nnodes}", f"--node-rank={own.node_rank or 0}"),
            *(f"--master-addr={own.master_addr}", f"--master-port={store.port if store else own.master_port}"),
            *(f"--max-restarts={own.max_restarts}", f"--rdzv-conf=timeout={max(60, int(cfg.timeout))}"),
            f"--log-dir={folder}",
            *(word.replace("$", "$$") for word in (str(HERE / "train_ddp.py"), *flags)),  # torchrun fills in $names
        ]
        error, stopped_by = run_torchrun(arguments, folder)
        del store
        if error:
            raise UserError(cause(error, folder))
    return 128 + stopped_by if stopped_by else 0


def run_agent(own: argparse.Namespace, cfg: Config, flags: list[str]) -> int:
    """Meet the other PCs, and start launch.py again for each team of them."""
    if sys.platform == "darwin" and not (cfg.trusted_network or "--trusted-network" in flags):
        raise UserError(
            "the encrypted link needs more loopback addresses than macOS has; connect the PCs by a tunnel such as "
            "Tailscale, and add --trusted-network on every PC"
        )
    if own.join is None and own.node_rank is None:  # by --node-rank, the others would wait in vain for the cause
        corpora.check_early(cfg)
    import_extra("asyncssh", "a run on several PCs")
    from joining import roles

    def command(cfg: Config, flags: list[str]) -> list[str]:
        ranks, more = ready_the_cards(cfg, own.nproc_per_node)
        more += [f"--nproc-per-node={ranks}", f"--max-restarts={own.max_restarts}"]
        return [sys.executable, str(HERE / "launch.py"), *flags, *more]

    if own.join is not None:
        typed = command_line.typed(flags, config.make_parser(), config.flag_defaults(), config.path_flags())
        return roles.join(Code.read(own.join), typed, flags, command)
    return (roles.invite if own.node_rank is None else roles.by_node_rank)(own, cfg, flags, command)


def plan_here(flags: list[str]) -> int:
    """Plan for --cards in this process, since a rank of its own would import torch a second time."""
    sys.argv = [str(HERE / "train_ddp.py"), *flags]
    runpy.run_path(sys.argv[0], run_name="__main__")
    return 0


def main() -> None:
    console.make_safe()
    gc.set_threshold(100_000)  # a quarter of torch's import is otherwise spent searching its objects for garbage
    try:
        status = launch(sys.argv[1:])
    except UserError as error:
        console.show_error(str(error))
        status = 1
    except KeyboardInterrupt:
        status = 130
    except SystemExit as exit:
        status = int(exit.code or 0)
    sys.stdout.flush()
    os._exit(status)  # torchrun's thread may still be waiting for a PC


if __name__ == "__main__":
    main()
