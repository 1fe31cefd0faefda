"""Chooses tensors and reductions, among those that Gloo accepts and gets right."""

FLOATS = ("float32", "float64", "float16", "bfloat16")
INTEGERS = ("int8", "uint8", "int32", "int64", "bool")
COMPLEX = ("complex64", "complex128")
REAL = FLOATS + INTEGERS
# Gloo can only send these.
RARE = ("int16", "uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2")

SHAPES = [(), (0,), (1,), (5,), (2, 3), (4, 3), (3, 0), (2, 1, 4), (1031,), (130, 257)] * 4 + [(300_001,)]
# With another layout than these, Gloo refuses a call or moves the wrong elements.
DENSE = ("transposed", "offset")
ANY = (*DENSE, "strided")


class Tensors:
    """The tensors of one step, which share a type and a shape."""

    def __init__(self, random, dtypes=REAL + COMPLEX, *, has_rows=False):
        self.random = random
        self.dtype = random.choice(dtypes)
        self.shape = random.choice([shape for shape in SHAPES if shape or not has_rows])
        self.scale = 1

    def reduction(self):
        ops = ["SUM", "SUM"]
        ops += ["PRODUCT", "MIN", "MAX"] if self.dtype in REAL else []
        ops += ["BAND", "BOR", "BXOR"] if self.dtype in INTEGERS else ["AVG"]
        op = self.random.choice(ops)
        if op == "AVG":
            # Then the mean is exact for up to four ranks, whether they divide first or last.
            self.scale = 12
        return f"ReduceOp.{op}"

    def one(self, layouts=(), rows=None):
        shape = self.shape if rows is None else (rows, *self.shape[1:])
        arguments = [str(self.random.randrange(1000)), str(shape), f"torch.{self.dtype}"]
        arguments += [f"scale={self.scale}"] if self.scale != 1 else []
        text = f"data({', '.join(arguments)})"
        return f"{self.random.choice(layouts)}({text})" if layouts and self.random.random() < 0.3 else text

    def several(self, count, layouts=()):
        return f"[{', '.join(self.one(layouts) for _ in range(count))}]"
