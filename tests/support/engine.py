"""The child's engine in this process, on real llama.cpp."""

from contextlib import closing

import msgspec

from jobs.engine.batching import Batching
from jobs.engine.child import limits_of
from jobs.engine.intake import Intake
from jobs.engine.messages import Setup, Submit, Wording
from jobs.engine.prompts import Prompts
from jobs.llama.context import Context
from jobs.llama.loading import load, load_vocabulary
from jobs.llama.vocabulary import Vocabulary
from jobs.models.files import ModelFiles
from jobs.models.header import read_header
from jobs.planning.replica import Replica
from jobs.request import Request, Sampling

DATE = "2031-03-04T05:06:07"


def ask(text, constraint=None, raw=False, **sampling):
    return Request(
        prompt=text, raw=raw, constraint=constraint, sampling=Sampling(**{"max_tokens": 8} | sampling)
    )


def prompts_of(model, template=None, date=DATE):
    files = ModelFiles("test", (str(model),))
    wording = Wording(template or read_header(files).chat_template, date)
    return Prompts(Vocabulary(load_vocabulary(files)), wording)


def evaluate(model, requests, slots=4, spare=4, context=512, cache_tokens=2048, batch_tokens=64, alone=False):
    """The answers in the requests' order, the engine's rows, and its counts."""
    files = ModelFiles("test", (str(model),))
    replica = Replica(slots, slots + spare, context, cache_tokens, threads=1, batch_tokens=batch_tokens)
    encoded = sorted(enumerate(map(msgspec.json.encode, requests)), key=lambda row: row[1])
    with closing(load(files, replica)) as loaded:
        intake = Intake(Vocabulary(loaded.vocab), replica, alone)
        rows, report = intake.rows(Submit(encoded, Wording(read_header(files).chat_template, DATE), context))
        loop = Batching(Context(loaded.contexts[0]), limits_of(Setup(files, replica, alone)))
        for row in rows:
            loop.add(row)
        answers = list(report.answers)
        while loop.busy:
            answers += [answer for row in loop.step() for answer in row.answers()]
    return sorted(answers, key=lambda answer: answer.row), rows, loop.counts


def answer(model, *requests, **options):
    return evaluate(model, requests, **options)[0]
