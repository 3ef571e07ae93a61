"""The products that `matmul.py` and `routes.py` time."""

import math
import random
from typing import NamedTuple

import torch


class Product(NamedTuple):
    m: int
    n: int
    k: int
    batch: int = 1
    transposed: str = ""  # "a", "b" or both

    def __str__(self):
        batch = f"{self.batch} x " * (self.batch > 1)
        return f"{batch}{self[:3]}" + "".join(
            f", {name.upper()} transposed" for name in self.transposed
        )

    def operands(self, dtype):
        return [
            noise(self.batch, columns, rows, dtype=dtype).mT
            if name in self.transposed
            else noise(self.batch, rows, columns, dtype=dtype)
            for name, rows, columns in [("a", self.m, self.k), ("b", self.k, self.n)]
        ]


class Chain(NamedTuple):
    m: int
    k: int
    n: int
    o: int
    batch: int = 1

    def __str__(self):
        return f"{self.batch} x " * (self.batch > 1) + str(self[:4])

    def operands(self, dtype):
        shapes = (self.m, self.k), (self.k, self.n), (self.n, self.o)
        return [noise(self.batch, *shape, dtype=dtype) for shape in shapes]


def noise(batch, *shape, dtype):
    tensor = torch.empty((batch,) * (batch > 1) + shape, dtype=dtype, device="cuda")
    return tensor.normal_(std=0.5) if dtype.is_floating_point else tensor.random_(-128, 128)


def random_products(seed, count):
    """Sizes spread evenly in their logarithm: general, tall, and batched. A third are aligned."""
    generator, products = random.Random(seed), []

    def size(least, most):
        value = int(math.exp(generator.uniform(math.log(least), math.log(most))))
        return max(value // 8 * 8, 8) if generator.random() < 0.3 else value

    while len(products) < count:
        kind, batch = generator.random(), 1
        if kind < 0.65:
            sizes = [size(100, 12_000) if kind < 0.5 else size(2, 20_000) for _ in range(3)]
        elif kind < 0.85:
            sizes = [size(3, 700) for _ in range(3)]
            sizes[generator.choice([0, 0, 0, 1, 2])] = size(20_000, 10**6)
        else:
            sizes, batch = [size(10, 1500) for _ in range(3)], size(4, 1000)
        m, n, k = sizes
        transposed = "a" * (generator.random() < 0.2) + "b" * (generator.random() < 0.4)
        if batch * m * n * k < 1.2e11 and batch * (m * n + n * k + m * k) < 3e8:
            products.append(Product(m, n, k, batch, transposed))
    return products


LARGE_ODD = [Product(4095, 4097, 4093), Product(8192, 50257, 768), Product(8192, 768, 50257)]
SMALLER_ODD = [Product(500_000, 131, 259), Product(1000, 1001, 1003)]
ALIGNED = [Product(4096, 4096, 4096), Product(512, 512, 64, 256)]
CHAINS = [Chain(500_000, 32, 128, 32), Chain(500_000, 64, 256, 64), Chain(200_000, 128, 512, 128)]
BATCHED_CHAINS = [Chain(m, k, m, k, 768) for k in (64, 128) for m in (256, 512, 1024, 2048)]
UNTUNED_CHAINS = [
    Chain(1_000_000, 3, 64, 20),
    Chain(300_001, 131, 259, 67),
    Chain(150_000, 96, 384, 96),
    Chain(65_536, 256, 1024, 256),
    Chain(65_536, 1024, 4096, 1024),
    Chain(2000, 64, 256, 64),
    Chain(100, 64, 8192, 64),
    Chain(197, 80, 197, 80, 512),
]
