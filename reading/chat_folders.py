"""The files that an app's export has beside its chats: settings, lists, attachments, and copies of the chats."""

import re
from collections.abc import Collection
from pathlib import PurePath

JSON_BESIDE = r"(?!conversations(-\d+)?\.json)[^/]*\.(json|html)"
THREAD = r"(your_\w+/)?messages/\w+/[^/]+/message_\d+"
# An app, the files by which its export's folder is known, and the files in there that have no chats.
EXPORTS = (
    ("Slack", (r"channels\.json", r"users\.json"), JSON_BESIDE),
    ("ChatGPT", (r"(conversations|user)\.json", r"chat\.html"), JSON_BESIDE),
    ("ChatGPT", (r"conversations\.json", r"user\.json"), JSON_BESIDE),
    ("Claude", (r"conversations\.json", r"(users|projects|memories)\.json"), rf"{JSON_BESIDE}|projects/.*"),
    ("Discord", (r"account/user\.json", r"messages/index\.json"), r"(?!messages/\w+/messages\.\w+$).*"),
    ("Meta", (rf"{THREAD}\.json",), rf"(?!{THREAD}\.json$)(.*\.json|.*no-data\.txt|(your_\w+/)?messages/.*)"),
    ("Telegram", (r"result\.json", r"(chats/chat_\d+/.*|stickers/.*)"), r"(chats|files|stickers)/.*"),
)
AS_WEB_PAGES = re.compile(rf"/((ChatExport_[^/]*|chats/chat_\d+)/messages\d*|{THREAD})\.html$")
ATTACHED = re.compile(r"/ChatExport_[^/]*/\w+/")


def without_chats(paths: Collection[PurePath]) -> dict[PurePath, str]:
    """Find those of these files that belong to an export and are not to be read, and give each one's reason."""
    reasons = {}
    for app, signs, others in EXPORTS:
        roots = set.intersection(*(_folders_with(sign, paths) for sign in signs))
        for path in paths if roots else ():
            inside = (path.relative_to(root).as_posix() for root in path.parents if root in roots)
            if any(re.fullmatch(others, name, re.IGNORECASE) for name in inside):
                reasons[path] = f"is a part of {app}'s export that has no chats of its own"
    for path in paths:
        if AS_WEB_PAGES.search(f"/{path.as_posix()}"):
            reasons[path] = "is a chat as a web page, whose speakers cannot be told apart; export it as JSON"
        elif ATTACHED.search(f"/{path.as_posix()}"):
            reasons[path] = "is a part of Telegram's export that has no chats of its own"
    return reasons


def _folders_with(sign: str, paths: Collection[PurePath]) -> set[PurePath]:
    pattern = re.compile(rf"(?:^|(?<=/)){sign}$", re.IGNORECASE)
    names = (path.as_posix() for path in paths if path.suffix in (".json", ".html"))
    return {PurePath(name[: found.start()]) for name in names if (found := pattern.search(name))}
