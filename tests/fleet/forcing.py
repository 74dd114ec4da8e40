"""Queues over several accelerators whose choices a test makes."""

from contextlib import contextmanager

import hetmem as hm
from hetmem._placement.contest import cuts_of
from tests.runtime import doubles


def gpus(count, base="cpu:1", **claims):
    """New simulated discrete GPUs, each with memory of its own."""
    return [
        doubles.wrap(hm.accelerator(base), type="discrete_gpu", **claims)[0] for _ in range(count)
    ]


@contextmanager
def forced(queue, choose):
    fleet = queue.__hetmem__.where.fleet
    fleet.force = choose
    try:
        yield queue
    finally:
        fleet.force = None


def split(*weights):
    """Split whatever can be, among the first accelerators and in these proportions."""

    def choose(contest):
        if contest.split is not None:
            engines = [way.engine for way in contest.singles]
            contest.split.cuts = cuts_of(list(zip(engines, weights, strict=False)))
        return contest.split

    return choose


def on(acc):
    return lambda contest: next((w for w in contest.singles if w.engine is acc._engine), None)


def at_random(random, counts):
    """Mostly splits, among two or more accelerators in any order."""

    def choose(contest):
        if contest.split is None or random.random() < 0.25:
            return random.choice([None, *contest.singles])
        ways = random.sample(contest.singles, random.randint(2, len(contest.singles)))
        contest.split.cuts = cuts_of([(way.engine, random.uniform(1, 3)) for way in ways])
        counts["(splits asked for)"] += 1
        return contest.split

    return choose


def places(trace):
    return {decision.accelerator for decision in trace.decisions}
