"""Four shapes of bulk job, as OpenAI Batch rows. Their prose is the running Python's own documentation."""

import ast
import json
import sysconfig
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count, product
from pathlib import Path
from random import Random
from typing import Any

type Body = dict[str, Any]

SUBJECTS = ["network", "text", "files", "math", "time", "processes"]
QUESTIONS = [
    "Sum this up in a sentence.",
    "What can go wrong here?",
    "Which parameter does it explain first?",
    "What does the caller get back?",
    "When would a programmer need this?",
    "Does anything have a default?",
    "Suggest a heading for it.",
    "What is easiest to misread in it?",
]
FIELDS = {
    "main_subject": {"enum": SUBJECTS},
    "names_some_exception": {"type": "boolean"},
    "explains_what_is_returned": {"type": "boolean"},
    "expected_reader": {"enum": ["novice", "professional", "specialist"]},
    "is_called_obsolete": {"type": "boolean"},
}


@cache
def docstrings() -> list[str]:
    texts = set()
    for module in Path(sysconfig.get_path("stdlib")).glob("*.py"):
        tree = ast.parse(module.read_bytes())
        owners = (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef | ast.FunctionDef))
        texts |= {" ".join((ast.get_docstring(owner) or "").split()) for owner in owners}
    return sorted(text for text in texts if len(text) in range(120, 421) and ">>>" not in text)


def passages(random: Random) -> Iterator[str]:
    """Endless, and never the same twice: once all are used, each gets the end of another."""
    texts = random.sample(docstrings(), len(docstrings()))
    yield from texts
    for shift in count(1):
        for first, second in zip(texts, texts[shift:] + texts[:shift], strict=True):
            yield first[: len(first) // 2] + second[len(second) // 2 :]


def conversation(system: str, user: str, **settings: Any) -> Body:
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    return {"model": "any", "messages": messages, "temperature": 0} | settings


def response_format(fields: Body) -> Body:
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return {"type": "json_schema", "json_schema": {"name": "facts", "strict": True, "schema": schema}}


def label(random: Random, rows: int) -> list[Body]:
    """A long instruction with twelve examples, a short item, and a word in reply."""
    text = passages(random)
    examples = [f"Passage: {next(text)}\nSubject: {random.choice(SUBJECTS)}" for _ in range(12)]
    system = "\n\n".join([f"Reply with one of these words: {', '.join(SUBJECTS)}.", *examples])
    return [conversation(system, f"Passage: {next(text)}\nSubject:", max_tokens=4) for _ in range(rows)]


def docqa(random: Random, rows: int) -> list[Body]:
    """Eight questions about each document, ordered by question, so that a document's rows lie apart."""
    text = passages(random)
    documents = ["\n\n".join(next(text) for _ in range(12)) for _ in range(max(1, rows // len(QUESTIONS)))]
    return [
        conversation("Answer briefly.", f"{document}\n\nQuestion: {question}", max_tokens=16)
        for question, document in product(QUESTIONS, documents)
    ]


def extract(random: Random, rows: int) -> list[Body]:
    """Five fields about each item, under a JSON Schema."""
    text = passages(random)
    form = response_format(FIELDS)
    system = "Fill in a JSON record about the passage."
    return [conversation(system, next(text), max_tokens=128, response_format=form) for _ in range(rows)]


def write(random: Random, rows: int) -> list[Body]:
    """Sampled prose of three lengths, with next to nothing shared."""
    text = passages(random)
    return [
        conversation(
            "Be thorough.",
            f"{next(text)}\n\nTurn this into a long lesson.",
            max_tokens=random.choice([32, 64, 128]),
            temperature=0.8,
            top_p=0.95,
            seed=random.getrandbits(31),
        )
        for _ in range(rows)
    ]


# Each with its rows at scale 1.
WORKLOADS: dict[str, tuple[Callable[[Random, int], list[Body]], int]] = {
    "label": (label, 128),
    "docqa": (docqa, 128),
    "extract": (extract, 64),
    "write": (write, 64),
}


def make(name: str, seed: int, scale: float) -> list[Body]:
    build, rows = WORKLOADS[name]
    return build(Random(seed), max(1, round(rows * scale)))


def save(bodies: list[Body], path: Path) -> None:
    call = {"method": "POST", "url": "/v1/chat/completions"}
    lines = ({"custom_id": f"row-{number}", **call, "body": body} for number, body in enumerate(bodies))
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
