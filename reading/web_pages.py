"""A web page's text. Resiliparse parses it as a browser does and lays it out, once menus and furigana are gone."""

import re
from typing import Any

from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.html import HTMLTree, NodeType

from reading.inline import END, GROUP, JAPANESE, SUB, SUP, rewritten, spelt_out

UNSEEN = "script, style, svg, title, img, area, video, audio, annotation, annotation-xml, rt, rp, .katex-html"
NOT_PROSE = r"nav, [hidden], [role=navigation], [role=doc-pagebreak], [epub\:type=pagebreak]"
HIDDEN = ":is([style*='display:none'], [style*='display: none']):not(:has(> math))"  # a picture stands in for MathML
MENU = re.compile(r"(?i)(?<![a-z])(g?nav(i|bar|igation)?|menu|sidebar|breadcrumbs?|pagination|footer)(?![a-z])")
AROUND_THE_PAGE = (
    r"[role=banner], [role=contentinfo], :is(header, footer, aside):not(:is(article, main, section) *, [epub\:type])"
)
XHTML = {  # what an HTML parser would misread
    r"<!DOCTYPE[^][<>]*\[[^]]*]>|<script\b[^<>]*/>": "",  # a </script> in its place could end a script that quotes it
    r"<(/?)\w+:(?=m[a-z]|annotation|semantics)": r"<\1",  # MathML with a prefix
    r"<(?![bB][rR]\b)([\w:]+)([^<>]*)/>": r"<\1\2></\1>",  # it would take what follows <span/> for its content
}
CELL, BREAK = "\ufdd4", "\ufdd5"
MARKED = {  # what goes before and after an element
    "sup, msup > :first-child + *, msubsup > :first-child + * + *": (SUP, END),
    "sub": (SUB, END),
    ":is(msub, msubsup) > :first-child + *": ("_" + GROUP, END),
    "mfrac > :first-child, msup > mrow:first-child, msup > mfrac:first-child": (GROUP, END),
    "mfrac > :first-child + *": ("/" + GROUP, END),
    "mroot > :first-child + *": ("^(1/", ")"),
    "msqrt": ("√" + GROUP, END),
    "mfenced, mroot > :first-child": ("(", ")"),
    "mn + mfrac, mtd, mtr": (" ", ""),
    "td:not(:first-child), th:not(:first-child)": (CELL, ""),
    ":is(td, th):last-child": ("", BREAK),
    "tr": (BREAK, ""),
    "summary, legend, dialog, search": (BREAK, BREAK),
}
WRAPPED = re.compile(rf"(?is)<pre\b.*?(?:</pre>|\Z)|(?<=[{JAPANESE}])((?:[ \t\n]|<(?!pre\b)[^<>]*>)+)(?=[{JAPANESE}])")


def text(content: bytes) -> str:
    page = rewritten(content.decode(), XHTML)
    tree = HTMLTree.parse(WRAPPED.sub(_unwrapped, page))
    if not (body := tree.body):  # it has only frames
        return ""
    for element in _select(body, "img[alt]"):  # a book draws a rare kanji as a picture
        if len(letter := element["alt"]) == 1 and not letter.isascii():
            element.replace_with(tree.create_text_node(letter))
    for element in _select(body, UNSEEN):
        element.remove()
    for element in _menus(body):
        element.remove()
    for element in _select(body, f"{NOT_PROSE}, {HIDDEN}"):
        element.remove()
    for element in _select(body, "label"):  # Resiliparse would leave it out
        element.replace_with(*element.child_nodes[:])
    for element in _select(body, "msup, msub, msubsup, mfrac"):  # white space between their parts is no text
        element.replace_children(*element.children[:])
    for selector, (before, after) in MARKED.items():
        for element in _select(body, selector):
            element.prepend(tree.create_text_node(before))
            element.append(tree.create_text_node(after))
    laid_out = re.sub(rf"{BREAK}[\s{BREAK}]*", BREAK, extract_plain_text(tree))
    rows = (" | ".join(cell.strip(" \t\n") for cell in row.split(CELL)).rstrip(" |") for row in laid_out.split(BREAK))
    return spelt_out("\n".join(rows))


def _select(root: Any, selector: str) -> Any:
    return root.query_selector_all(selector)[:]  # without the slice, each step of a loop would search the page again


def _unwrapped(gap: re.Match[str]) -> str:
    """Between two Japanese characters, a line end in the source is no space, even beside a tag."""
    return "".join(re.findall("<[^<>]*>", gap[1])) if "\n" in (gap[1] or "") else gap[0]


def _menus(body: Any) -> list[Any]:
    """Find the elements that are named like menus, and are mostly links.

    A name alone does not tell a menu, since a page's whole content may be in a class like has-sidebar.
    """
    suspects = [each for each in _select(body, "[class], [id]") if MENU.search(f"{each.class_name} {each.id}")]
    suspects += _select(body, AROUND_THE_PAGE)
    letters: dict[Any, tuple[int, int]] = {}
    for element in suspects:
        if element not in letters:  # unclosed tags nest thousands deep, and the outermost count serves them all
            letters |= _count_letters(element)
    return [element for element in suspects if 2 * letters[element][1] > letters[element][0]]


def _count_letters(root: Any) -> dict[Any, tuple[int, int]]:
    """For the root and each element in it, count the letters of its text, and those of the links inside it."""
    links = set(_select(root, "a[href], a:not([id], [name])"))  # an anchor is no link
    counts: dict[Any, tuple[int, int]] = {}
    for element in reversed([root, *_select(root, "*")]):  # children come before their parent
        letters = linked = 0
        for child in element.child_nodes[:]:
            if child.type == NodeType.TEXT:
                letters += len("".join(child.text.split()))
            elif child in counts:
                its_letters, its_linked = counts[child]
                letters += its_letters
                linked += its_linked + (its_letters if child in links else 0)
        counts[element] = letters, linked
    return counts
