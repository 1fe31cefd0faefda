"""Steps of sends and receives. Messages of one group and tag keep their order."""

from difference.generator.tensors import COMPLEX, RARE, REAL, Tensors


def own_tag(step):
    return 1000 + step


def message(script, group):
    step, random, name = next(script.numbers), script.random, group.name
    sender, receiver = random.sample(group.ranks, 2)
    tensors, tag = Tensors(random, REAL + COMPLEX + RARE), random.choice([0, 0, 999, own_tag(step), 2**31 - 1])
    sent = tensors.one(["offset"])
    received = tensors.one(["offset"], tensors.shape[0] + 3 if tensors.shape and script.chance(0.2) else None)
    for rank, peer, verb, tensor in (sender, receiver, "send", sent), (receiver, sender, "recv", received):
        setup, arguments, keys = f"x{step} = {tensor}", f"x{step}, {peer}, {name}, tag={tag}", [(group, tag)]
        if script.chance(0.4):
            script.add(rank, f"{setup}\nshow({step}, dist.{verb}({arguments}), x{step})", keys)
            continue
        is_method = tensors.dtype not in COMPLEX and script.chance(0.3)
        start = f"{name}.{verb}([x{step}], {group.ranks.index(peer)}, {tag})" if is_method else f"dist.i{verb}({arguments})"
        script.start(
            rank, group, f"{setup}\nw{step} = {start}", keys, f"show({step}, w{step}.wait({random.choice(['', 'LONG'])}), x{step})"
        )


def any_source(script, group):
    """Several ranks send to one, which takes their messages as they come."""
    step, random, name = next(script.numbers), script.random, group.name
    receiver, *senders = random.sample(group.ranks, random.randint(2, len(group.ranks)))
    tensors, where = Tensors(random), f"group={name}, tag={own_tag(step)}"
    if 0 in tensors.shape:
        tensors.shape = (2,)  # Gloo takes an empty message only from a named rank
    for rank in senders:
        script.add(rank, f"dist.send({tensors.one()}, {receiver}, {where})", keys=())
    setup = f"x{step} = {tensors.several(len(senders))}"
    if script.chance(0.5):
        script.add(receiver, f"{setup}\nshow({step}, sorted((dist.recv(x, {where}), text_of(x)) for x in x{step}))", keys=())
        return
    wait = f"show({step}, sorted((w.wait(), w._source_rank(), text_of(x)) for w, x in zip(w{step}, x{step})))"
    script.start(receiver, group, f"{setup}\nw{step} = [dist.irecv(x, {where}) for x in x{step}]", (), wait)


def batch(script, group):
    """Each rank sends to the next in a ring."""
    step, random = next(script.numbers), script.random
    ring, tensors = random.sample(group.ranks, random.randint(2, len(group.ranks))), Tensors(random)
    tag = random.choice([0, own_tag(step)])
    for index, rank in enumerate(ring):
        parts = [f"isend, y{step}, {ring[(index + 1) % len(ring)]}", f"irecv, x{step}, {ring[index - 1]}"]
        operations = ", ".join(f"dist.P2POp(dist.{part}, {group.name}, {tag})" for part in random.sample(parts, 2))
        text = f"x{step}, y{step} = {tensors.one()}, {tensors.one()}\nw{step} = dist.batch_isend_irecv([{operations}])"
        script.start(rank, group, text, [(group, tag)], f"show({step}, [w.wait() for w in w{step}], x{step})")


def object_message(script, group):
    step, (sender, receiver) = next(script.numbers), script.random.sample(group.ranks, 2)
    script.add(sender, f"dist.send_object_list([{step}, 'text'], {receiver}, {group.name})", [(group, 0)])
    script.add(receiver, f"show({step}, dist.recv_object_list(x := [None] * 2, {sender}, {group.name}), x)", [(group, 0)])
