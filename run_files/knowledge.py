"""General questions that a rule can mark, and what a run's answers to them say that it forgot.

An answer is right if it has the pattern anywhere, so a style costs nothing: "Aye, Paris, dearie" is right. No question
has its own pattern, so repeating it earns nothing. Nothing is trained on these.
"""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from reading.sources import KNOWLEDGE
from run_files import metrics_log
from run_files.metrics_log import Row

QUESTIONS = {
    # These ask for facts.
    "What is the capital of Japan?": "tokyo",
    "What is the capital of Spain?": "madrid",
    "Which planet is the largest in the solar system?": "jupiter",
    "Which planet is known as the Red Planet?": "mars",
    "What is the chemical symbol for gold?": "au",
    "What is the chemical formula of water?": "h2o",
    "Who wrote Romeo and Juliet?": "shakespeare",
    "Who painted the Mona Lisa?": "leonardo|vinci",
    "What is the largest ocean on Earth?": "pacific",
    "What is the highest mountain in the world?": "everest",
    "In which country are the pyramids of Giza?": "egypt",
    "What language do people speak in Brazil?": "portuguese",
    "Which organ pumps blood through the body?": "heart",
    "What do bees make?": "honey",
    "In what year did the Second World War end?": "1945",
    "Who was the first president of the United States?": "washington",
    # These are sums.
    "What is 2 + 3?": "5|five",
    "What is 10 - 4?": "6|six",
    "What is 7 times 8?": "56",
    "What is half of 100?": "50|fifty",
    "How many days are there in a week?": "7|seven",
    "How many minutes are there in an hour?": "60|sixty",
    # These ask for lists.
    "List the days of the week.": "tuesday.+wednesday.+thursday.+friday",
    "Name the four seasons.": "summer.+(autumn|fall)",
    "List the first three months of the year.": "january.+february.+march",
    "Name the first three planets from the Sun.": "mercury.+venus.+earth",
    "Count from 1 to 5.": "2.+3.+4|two.+three.+four",
    # These ask for code.
    "Write a Python function that adds two numbers.": r"def \w+\(.+return \w+ ?\+ ?\w+",
    "Write a line of Python that prints Hello.": r"print\(.hello",
    "Write a Python loop over the numbers from 0 to 9.": r"for \w+ in range\((0, ?)?10",
    "Write an SQL query for all rows of the table users.": r"select \*\s+from users",
    # These are simple instructions.
    "Translate 'thank you' into French.": "merci",
    "Give the opposite of 'hot'.": "cold",
    "Give the plural of 'child'.": "children",
    "Give the past tense of 'go'.": "went",
    "Correct the spelling: 'recieve'.": "receive",
    # The same kinds follow in Japanese.
    "フランスの首都はどこですか？": "パリ|paris",
    "日本で一番高い山は何ですか？": "富士|fuji",
    "太陽系で一番大きい惑星は何ですか？": "木星|jupiter",
    "水の化学式は何ですか？": "h2o",
    "『坊っちゃん』を書いたのは誰ですか？": "漱石",
    "3たす4はいくつですか？": "7|七",
    "1年は何か月ありますか？": "12|十二",
    "日本の四季を順に挙げてください。": "春.*夏.*秋.*冬",
    "一週間の曜日をすべて挙げてください。": "火.+水.+木.+金",
    "二つの数を足すPythonの関数を書いてください。": r"def \w+\(.+return \w+ ?\+ ?\w+",
    "「猫」を英語に訳してください。": "cats?",
    "「大きい」の反対の言葉は何ですか？": "小さ|ちいさ",
}


def is_right(pattern: str, answer: str) -> bool:
    """Whether the answer has the pattern as whole words. NFKC makes H₂O and １２ plain."""
    words = rf"(?<![a-z0-9])(?:{pattern})(?![a-z0-9])"
    return bool(re.search(words, unicodedata.normalize("NFKC", answer), re.IGNORECASE | re.DOTALL))


def read(folder: Path) -> list[Row]:
    """The run's record: a row for each question, with `before`, and once the run has ended `after` and `step`."""
    kinds = {"question": str, "before": str, "after": str, "step": int}
    return metrics_log.read_intact(folder / KNOWLEDGE, kinds, optional=["after", "step"])


def knew(row: Row, when: str) -> bool:
    return row["question"] in QUESTIONS and is_right(QUESTIONS[row["question"]], row.get(when, ""))


def lost(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if knew(row, "before") and not knew(row, "after")]


def totals(rows: Sequence[Row]) -> Row:
    """Count what the model knew before and after. The result is empty until the trained model has answered."""
    if not (rows and all({"after", "step"} <= row.keys() for row in rows)):
        return {}
    known = {when: sum(knew(row, when) for row in rows) for when in ("before", "after")}
    return {"questions": len(rows), **known, "lost": len(lost(rows))}


def in_words(score: Row) -> str:
    return f"knew {score['before']} of {score['questions']} general questions before and {score['after']} after"
