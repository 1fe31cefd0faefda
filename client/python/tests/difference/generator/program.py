"""Chooses the steps of a program, and has those that make and end groups, threads and ranks."""

from dataclasses import dataclass
from random import Random

from difference.forked import nodes_of
from difference.generator import collectives, messages, timeouts
from difference.generator.script import Group, Script

LAYOUTS = ("2", "1+1", "3", "2+1", "2+2")
COLLECTIVES = [collectives.collective] * 12 + [collectives.blocking_collective] * 2 + [collectives.refused_collective]
MESSAGES = [messages.message] * 4 + [messages.any_source, messages.batch, messages.object_message]


@dataclass(frozen=True)
class Program:
    seed: int
    layout: str
    backend: str | None
    # It defines a function for each rank: rank0, rank1 and so on.
    source: str
    ends_a_process: bool


def generate(seed):
    random = Random(seed)
    layout, backend = random.choice(LAYOUTS), random.choice(["gloo", "gloo", "cpu:gloo", None])
    writer = Writer(random, size := len(nodes_of(layout)))
    for _ in range(random.randrange(4)):
        writer.make_group()
    for _ in range(random.randint(5, 25)):
        writer.add_step()
    heading = f"# seed {seed}, layout {layout}, backend {backend}"
    source = "\n\n".join([heading, *(writer.script.function(rank, f"rank{rank}") for rank in range(size))])
    return Program(seed, layout, backend, source, writer.ends_a_process)


class Writer:
    def __init__(self, random, size):
        self.random, self.size, self.script = random, size, Script(random, size)
        self.world = Group("world", tuple(range(size)))
        # Those that have not been destroyed, and have all their ranks.
        self.groups = [self.world]
        self.ends_a_process = False

    def add_step(self):
        weights = {self.call: 80, self.make_group: 5, self.destroy_group: 4, self.run_threads: 6, self.time_out: 2, self.leave: 2}
        self.random.choices(list(weights), list(weights.values()))[0]()
        for rank in range(self.size):
            self.script.wait(rank, probability=0.25)

    def call(self):
        group = self.random.choice(self.groups)
        steps = [*COLLECTIVES, collectives.monitored_barrier, *([*MESSAGES, timeouts.expired_wait] if len(group.ranks) > 1 else [])]
        self.random.choice(steps)(self.script, group)

    def time_out(self):
        group, other = self.random.choice(self.groups), self.random.choice(self.groups)
        if other != group:
            timeouts.patient_group(self.script, group, other)
        elif len(group.ranks) > 1:
            self.random.choice([timeouts.patient_call, timeouts.standing_receive])(self.script, group)

    def make_group(self):
        if self.world not in self.groups:
            return
        ranks = self.random.sample(range(self.size), self.random.choice([1, *[*range(2, self.size + 1)] * 4]))
        option = self.random.choice(["", ", backend='gloo'", ", timeout=LONG", ", timeout=timedelta(days=10000)", ", sort_ranks=False"])
        group = Group(f"g{next(self.script.numbers)}", tuple(ranks if "sort_ranks" in option else sorted(ranks)))
        self.groups.append(group)
        for rank in range(self.size):
            self.script.add(rank, f"{group.name} = dist.new_group({ranks}{option})" + (f"\ncheck({group.name})" if rank in ranks else ""))

    def destroy_group(self):
        group = self.random.choice(self.groups)
        if group == self.world or len(self.groups) == 1:
            return
        self.groups.remove(group)
        for rank in group.ranks:
            self.script.wait(rank, group)
            self.script.add(rank, f"dist.destroy_process_group({group.name})")

    def run_threads(self):
        """Each thread has the collectives or the messages of one group to itself."""
        jobs = [(group, COLLECTIVES) for group in self.groups] + [(group, MESSAGES) for group in self.groups if len(group.ranks) > 1]
        names = [[] for _ in range(self.size)]
        for group, steps in self.random.sample(jobs, min(len(jobs), 3)):
            thread, name = Script(self.random, self.size, self.script.numbers), f"thread{next(self.script.numbers)}"
            for _ in range(self.random.randint(1, 4)):
                self.random.choice(steps)(thread, group)
            for rank in group.ranks:
                self.script.add(rank, thread.function(rank, name))
                names[rank].append(name)
        for rank, own in enumerate(names):
            if own:
                self.script.add(rank, f"in_threads({', '.join(own)})")

    def leave(self):
        """A rank ends while the others go on, in the groups that it was not in."""
        rank = self.random.choice(self.random.choice(self.groups).ranks)
        if not (others := [group for group in self.groups if rank not in group.ranks]):
            return
        self.groups = others
        self.script.wait(rank)
        if self.script.chance(0.5):
            self.script.add(rank, "sys.exit()  # without destroy_process_group")
            self.ends_a_process = True
        if self.script.chance(0.5):
            self.script.add(others[0].ranks[0], "outlast_short()")
