"""Steps with short timeouts. None depends on how fast a rank is: a short timeout either must expire, or does not apply."""

from difference.generator.messages import own_tag


def expired_wait(script, group):
    """One rank joins an all-reduce only once another rank's wait for it has expired."""
    step, name = next(script.numbers), group.name
    eager, late = script.random.sample(group.ranks, 2)
    script.add(late, f"dist.recv(torch.ones(1), {eager}, {name}, {own_tag(step)})")
    for rank in group.ranks:
        start = f"w{step} = dist.all_reduce(x{step} := torch.tensor([{rank}]), group={name}, async_op=True)"
        script.start(rank, group, start, [group], f"show({step}, w{step}.wait(), x{step})")
    script.add(eager, f"with refused({step}):\n    w{step}.wait(timedelta(milliseconds=20))")
    script.add(eager, f"dist.send(torch.ones(1), {late}, {name}, {own_tag(step)})")


def patient_call(script, group):
    """A call's own timeout outlasts that of its group."""
    step, name, late = next(script.numbers), group.name, script.random.choice(group.ranks)
    for rank in group.ranks:
        call = f"{name}.allreduce(x := torch.tensor([{rank}]), timeout=LONG).wait()\nshow({step}, x)"
        _with_short_timeout(script, rank, group, f"outlast_short()\n{call}" if rank == late else call)


def standing_receive(script, group):
    """A receive has no deadline until it is waited for."""
    step, name = next(script.numbers), group.name
    sender, receiver = script.random.sample(group.ranks, 2)
    where = f"{name}, {own_tag(step)}"
    _with_short_timeout(script, receiver, group, f"w{step} = dist.irecv(x{step} := torch.zeros(1), {sender}, {where})\noutlast_short()")
    script.add(receiver, f"dist.send(torch.ones(1), {sender}, {where})\nshow({step}, w{step}.wait(), x{step})")
    script.add(sender, f"dist.recv(x := torch.zeros(1), {receiver}, {where})\ndist.send(x + 1, {receiver}, {where})")


def patient_group(script, group, hasty):
    """The short timeout of one group does not bind another."""
    step, late = next(script.numbers), script.random.choice(group.ranks)
    for rank in group.ranks:
        call = f"dist.all_reduce(x := torch.tensor([{rank}]), group={group.name})\nshow({step}, x)"
        call = f"outlast_short()\n{call}" if rank == late else call
        if rank in hasty.ranks:
            _with_short_timeout(script, rank, hasty, call)
        else:
            script.add(rank, call)


def _with_short_timeout(script, rank, group, text):
    script.wait(rank, group)
    script.add(rank, f"dist.set_timeout(SHORT, {group.name})\n{text}\ndist.set_timeout(LONG, {group.name})")
