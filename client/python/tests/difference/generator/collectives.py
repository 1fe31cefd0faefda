"""Steps in which all ranks of a group make one call. In a call's text, X is the output and Y the input."""

import re
from dataclasses import dataclass

from difference.generator.tensors import ANY, DENSE, FLOATS, REAL, Tensors

WAITS = ("{}.wait()", "{}.wait(LONG)")
ALL_WAITS = (*WAITS, "{}.get_future().wait()", "poll({})")


@dataclass
class Call:
    """One rank's part. The function of torch.distributed lacks its last arguments; the method of the group is whole."""

    function: str
    method: str = ""
    x: str = "None"
    y: str = "None"
    shown: str = "X, Y"
    # The ways to wait for it.
    waits: tuple[str, ...] = WAITS


def all_reduce(random, size):
    op = (tensors := Tensors(random)).reduction()
    # A transposed tensor is reduced as it lies in memory, so all ranks must have it alike.
    layout = random.choice(["{}", "{}", "transposed({})"])
    methods = [f"allreduce([X], {op})", f"allreduce(X, op={op}, timeout=LONG)"] if tensors.dtype in REAL else [""]
    return [Call(f"all_reduce(X, {op}", random.choice(methods), layout.format(tensors.one()), waits=ALL_WAITS) for _ in range(size)]


def sparse_all_reduce(random, size):
    tensors = Tensors(random, ("float32", "float64", "int64"))
    tensors.shape = random.choice([(6,), (4, 3), (50, 2)])
    dimensions = random.randint(1, len(tensors.shape))
    return [Call("all_reduce(X", "allreduce([X])", f"{tensors.one()}.to_sparse({dimensions})") for _ in range(size)]


def all_reduce_coalesced(random, size):
    op, count = (tensors := Tensors(random, REAL)).reduction(), random.randint(1, 3)
    return [Call(f"all_reduce_coalesced(X, {op}", "", tensors.several(count, ANY), waits=WAITS[:1]) for _ in range(size)]


def broadcast(random, size):
    tensors, root, layout = Tensors(random), random.randrange(size), random.choice(["{}", "{}", "transposed({})"])
    method = f"broadcast(X, {root})" if tensors.dtype in REAL else ""
    return [Call(f"broadcast(X, group_src={root}", method, layout.format(tensors.one()), waits=ALL_WAITS) for _ in range(size)]


def reduce(random, size):
    op, root = (tensors := Tensors(random)).reduction(), random.randrange(size)
    method = f"reduce(X, {root}, {op})" if tensors.dtype in REAL else ""
    # Gloo leaves partial sums on the other ranks.
    shown = ["X" if rank == root else "X.shape" for rank in range(size)]
    return [Call(f"reduce(X, op={op}, group_dst={root}", method, tensors.one(["offset"]), shown=own) for own in shown]


def all_gather(random, size):
    method = "allgather(X, Y)" if (tensors := Tensors(random)).dtype in REAL else ""
    return [Call("all_gather(X, Y", method, tensors.several(size, ANY), tensors.one(ANY)) for _ in range(size)]


def all_gather_single(random, size):
    rows = size * (tensors := Tensors(random, has_rows=True)).shape[0]
    method = "all_gather_single(X, Y)" if tensors.dtype in REAL else ""
    return [Call("all_gather_single(X, Y", method, tensors.one(ANY, rows), tensors.one(ANY)) for _ in range(size)]


def gather(random, size):
    tensors, root = Tensors(random, REAL), random.randrange(size)
    outputs = [tensors.several(size, ANY) if rank == root else "[]" for rank in range(size)]
    return [Call(f"gather(Y, X, group_dst={root}", f"gather(X, Y, {root})", own, tensors.one(DENSE)) for own in outputs]


def scatter(random, size):
    tensors, root = Tensors(random), random.randrange(size)
    inputs = [tensors.several(size, ["offset"]) if rank == root else "[]" for rank in range(size)]
    method = f"scatter(X, Y, {root})" if tensors.dtype in REAL else ""
    return [Call(f"scatter(X, Y, group_src={root}", method, tensors.one(["offset"]), own) for own in inputs]


def reduce_scatter(random, size):
    op = (tensors := Tensors(random, REAL, has_rows=True)).reduction()
    rows = [random.randrange(4) for _ in range(size)] if random.random() < 0.3 else [None] * size
    inputs = [f"[{', '.join(tensors.one(rows=count) for count in rows)}]" for _ in range(size)]
    return [Call(f"reduce_scatter(X, Y, {op}", "", tensors.one(rows=rows[rank]), inputs[rank], shown="X") for rank in range(size)]


def reduce_scatter_single(random, size):
    op = (tensors := Tensors(random, has_rows=True)).reduction()
    rows = size * tensors.shape[0]
    # Gloo would add up a transposed input as it lies in memory.
    inputs = [tensors.one(["offset", "strided"], rows) for _ in range(size)]
    return [Call(f"reduce_scatter_single(X, Y, {op}", "", tensors.one(ANY), own) for own in inputs]


def all_to_all(random, size):
    tensors = Tensors(random)
    return [Call("all_to_all(X, Y", "", tensors.several(size, ANY), tensors.several(size, ANY)) for _ in range(size)]


def all_to_all_single(random, size):
    tensors, is_even, calls = Tensors(random, has_rows=True), random.random() < 0.3, []
    most = 700 if len(tensors.shape) == 1 else 7
    rows = [[tensors.shape[0] if is_even else random.choice([0, 1, 2, most]) for _ in range(size)] for _ in range(size)]
    for rank in range(size):
        sent, received = rows[rank], [row[rank] for row in rows]
        form = random.choice(["{}", "tuple({})", "np.array({})", "list(np.array({}))", "list(torch.tensor({}))"])
        splits = "[], []" if is_even and random.random() < 0.7 else f"{form.format(received)}, {form.format(sent)}"
        method = f"alltoall_base(X, Y, {splits})" if tensors.dtype in REAL else ""
        calls.append(Call(f"all_to_all_single(X, Y, {splits}", method, tensors.one(rows=sum(received)), tensors.one(rows=sum(sent))))
    return calls


def barrier(random, size):
    return [Call(random.choice(["barrier(", "barrier(timeout=LONG"]), "barrier()") for _ in range(size)]


KINDS = [all_reduce] * 3 + [sparse_all_reduce, all_reduce_coalesced, broadcast, reduce, all_gather, all_gather_single, gather, scatter]
KINDS += [reduce_scatter, reduce_scatter_single, all_to_all, all_to_all_single, all_to_all_single, barrier]


def collective(script, group):
    """Each rank chooses for itself how to make the call."""
    step, random = next(script.numbers), script.random

    def named(text):
        return re.sub(r"\b[XY]\b", lambda letter: f"{letter[0].lower()}{step}", text)

    for rank, call in zip(group.ranks, random.choice(KINDS)(random, len(group.ranks)), strict=True):
        tensors, show = named(f"X, Y = {call.x}, {call.y}"), named(f"show({step}, {call.shown})")
        function = named(f"dist.{call.function}, group={group.name}").replace("(, ", "(")
        if script.chance(0.4):
            script.add(rank, f"{tensors}\n{function})\n{show}", [group])
            continue
        start = named(f"{group.name}.{call.method}") if call.method and script.chance(0.3) else f"{function}, async_op=True)"
        wait = random.choice(call.waits).format(f"w{step}")
        script.start(rank, group, f"{tensors}\nw{step} = {start}", [group], f"{wait}\n{show}")


def blocking_collective(script, group):
    """These have no asynchronous form."""
    step, random, name = next(script.numbers), script.random, group.name
    tensors, root, size = Tensors(random, FLOATS, has_rows=True), random.choice(group.ranks), len(group.ranks)
    text = random.choice(
        [
            f"dist.all_gather_object(x := [None] * {size}, {{own}}, {name})",
            f"dist.broadcast_object_list(x := [{{own}}, None], {root}, {name})",
            f"dist.scatter_object_list(x := [None], [{{own}}] * {size}, {root}, {name})",
            f"x = functional.wait_tensor(functional.all_reduce({{tensor}}, 'sum', {name}))",
            f"with dist._coalescing_manager({name}):\n    for each in (x := [{{tensor}}, torch.ones(2, dtype=torch.{tensors.dtype})]):\n"
            f"        dist.all_reduce(each, group={name})",
        ]
    )
    for rank in group.ranks:
        script.add(rank, text.format(own=f"'{rank}' * {random.randrange(9)}", tensor=tensors.one()) + f"\nshow({step}, x)", [group])


def monitored_barrier(script, group):
    arguments = script.random.choice(["", ", LONG", ", wait_all_ranks=True"])
    for rank in group.ranks:
        # Gloo makes it of messages with low tags.
        script.add(rank, f"dist.monitored_barrier({group.name}{arguments})", [group, (group, 0)])


REFUSED = [
    "broadcast(torch.ones(2), group_src=9",
    "all_reduce(torch.ones(2, dtype=torch.complex64), ReduceOp.MAX",
    "all_reduce(torch.ones(2).to_sparse(), ReduceOp.MAX",
    "all_gather([torch.ones(2)] * 9, torch.ones(2)",
    "all_gather_single(torch.ones(37), torch.ones(2)",
    "all_to_all_single(torch.ones(4), torch.ones(4), [1] * 9, [1] * 9",
]


def refused_collective(script, group):
    step, call = next(script.numbers), script.random.choice(REFUSED)
    for rank in group.ranks:
        script.add(rank, f"with refused({step}):\n    dist.{call}, group={group.name})", [group])
