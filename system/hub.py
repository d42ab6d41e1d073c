"""Files from the Hugging Face Hub, where a fault of the network is never taken for a file that does not exist.

transformers goes on without an optional file that it fails to fetch, such as a chat template. So ask for such a file
here first. The cache then has it, if the Hub does.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import huggingface_hub
from huggingface_hub import errors, try_to_load_from_cache

from errors import UserError, first_line

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json")
OLDER_TOKENIZER_FILES = ("vocab.json", "merges.txt", "tokenizer.model")
TEMPLATE, MORE_TEMPLATES = "chat_template.jinja", "additional_chat_templates/"
_CLIENTS_ERROR = errors.HfHubHTTPError.__mro__[1]  # of httpx or httpx2, whichever this huggingface_hub uses


class Unreachable(UserError):
    """A download has failed, which says nothing about the model. Never go on as if the file did not exist."""


def _unreachable(what: str, reason: BaseException) -> Unreachable:
    return Unreachable(
        f"the network or the Hub failed while fetching {what} ({first_line(reason)}); check the connection and run "
        "the same command, which goes on from where it was, or set HF_HUB_OFFLINE=1 if all is downloaded already"
    )


def _is_a_fault(error: BaseException) -> bool:
    """Tell whether a download failed because of the network or the Hub. All but a few known errors count."""
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in (408, 429) or error.response.status_code >= 500
    if isinstance(error, ValueError | errors.OfflineModeIsEnabled) or "No space left" in str(error):
        return False
    return isinstance(error, ConnectionError | TimeoutError) or not getattr(error, "errno", None)  # else the disk's


@contextmanager
def _faults_named(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = (isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__) or error
        raise (_unreachable(what, reason) if _is_a_fault(reason) else reason) from None


def fault_behind(error: BaseException) -> Unreachable | None:
    """Find a network fault among the causes of an error in a library's own download, such as of a data set."""
    link: BaseException | None = error
    while link:
        if isinstance(link, Unreachable):
            return link
        if isinstance(link, _CLIENTS_ERROR):
            return _unreachable("a file", link) if _is_a_fault(link) else None
        link = link.__cause__ or link.__context__
    return None


def cached(name: str, file: str, revision: str | None = None) -> str | None:
    """Return the file's path, if it is in the folder of that name or has been downloaded."""
    if os.path.exists(name):
        return path if os.path.isfile(path := os.path.join(name, file)) else None
    with suppress(ValueError):  # the name is that of a folder which has gone
        return found if isinstance(found := try_to_load_from_cache(name, file, revision=revision), str) else None
    return None


def fetch(name: str, file: str, revision: str | None = None) -> str | None:
    """Download a file and return its path, or None if the model has none. HF_HUB_OFFLINE leaves only the cache."""
    if os.path.exists(name):
        return cached(name, file)
    if try_to_load_from_cache(name, file, revision=revision) and not cached(name, file, revision):
        return None  # the cache remembers that the Hub has said so
    try:
        with suppress(errors.OfflineModeIsEnabled), _faults_named(f"{file} of {name}"):
            return huggingface_hub.hf_hub_download(name, file, revision=revision)
    except errors.HfHubHTTPError as error:
        no_model = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
        if no_model or error.response.status_code != 404:
            raise
    return None


def fetch_optional(name: str, file: str, revision: str | None = None) -> str | None:
    """Do what `fetch` does, but return None for a wrong name or a refusal. Loading the model will explain those."""
    with suppress(errors.HfHubHTTPError, ValueError):
        return fetch(name, file, revision)
    return None


def listing(name: str, revision: str | None = None) -> list[str]:
    """Name a model's files. There are none when offline, or from a mirror that only serves files."""
    with suppress(OSError, ValueError), _faults_named(f"the list of files of {name}"):
        return huggingface_hub.list_repo_files(name, revision=revision)
    return []


def fetch_tokenizer(name: str, revision: str | None = None) -> None:
    """Download a tokenizer's files. transformers would go on without one that fails, and give other tokens."""
    if os.path.exists(name):
        return
    # These come before the tokenizer's settings, so that a start which finds those needs no network for a listing.
    for file in () if cached(name, TOKENIZER_FILES[0], revision) else listing(name, revision):
        if file.startswith(MORE_TEMPLATES):
            fetch_optional(name, file, revision)
    for file in (*TOKENIZER_FILES, TEMPLATE):
        fetch_optional(name, file, revision)
    for file in () if cached(name, "tokenizer.json", revision) else OLDER_TOKENIZER_FILES:
        fetch_optional(name, file, revision)
