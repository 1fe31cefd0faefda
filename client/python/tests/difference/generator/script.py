"""The lines of each rank.

Steps are added in one order for all ranks, so the program could run them one at a time, and cannot deadlock. Each rank then
departs from that order in two ways that never make another rank wait longer: it starts a call earlier, or waits for it later.
"""

import itertools
from dataclasses import dataclass

# A line with this key stays ahead of all calls of later steps.
FENCE = "fence"


@dataclass(frozen=True)
class Group:
    name: str
    ranks: tuple[int, ...]


class Script:
    def __init__(self, random, size, numbers=None):
        self.random = random
        self.numbers = numbers or itertools.count(1)
        # (text, keys). Lines that share a key must keep their order, as the collectives of one group must.
        self.lines = [[] for _ in range(size)]
        # (group, text), for each call that has not been waited for.
        self.waits = [[] for _ in range(size)]

    def chance(self, probability):
        return self.random.random() < probability

    def add(self, rank, text, keys=(FENCE,)):
        self.lines[rank].append((text, set(keys)))

    def start(self, rank, group, text, keys, wait):
        """Adds a call that does not block."""
        lines = self.lines[rank]
        earliest = max((index + 1 for index, (_, held) in enumerate(lines) if held & {FENCE, *keys}), default=0)
        lines.insert(self.random.choice([earliest, self.random.randint(earliest, len(lines)), len(lines)]), (text, set(keys)))
        self.waits[rank].append((group, wait))

    def wait(self, rank, group=None, probability=1):
        """Waits for a rank's calls, in any order: those of one group, or of all."""
        for entry in self.random.sample(self.waits[rank], len(self.waits[rank])):
            if group in (None, entry[0]) and self.chance(probability):
                self.waits[rank].remove(entry)
                self.add(rank, entry[1], keys=())

    def function(self, rank, name):
        """The source of a rank's lines, with which it has waited for all its calls."""
        self.wait(rank)
        body = "\n".join(text for text, _ in self.lines[rank]) or "pass"
        return "\n    ".join([f"def {name}():", *body.splitlines()])
