"""Right kernels of unusual designs, and faulty ones that go further than those designs."""

from functools import reduce

import torch
import torch.distributed as dist

from mc2_harness import process_group


def exact(x1, x2):
    return (x1.float() @ x2.float()).to(x1.dtype)


def flushing(limit=1):
    """Operands and results under `limit` times the least normal number become 0."""

    def flushed(values):
        return values * (values.abs() >= limit * torch.finfo(values.dtype).tiny)

    return lambda x1, x2: flushed(exact(flushed(x1), flushed(x2)))


def truncating(bits=24, block=4):
    """After each block of products, the accumulator is cut to so many significant bits."""

    def product(x1, x2):
        total = torch.zeros(len(x1), x2.shape[1], dtype=torch.float64)
        for left, right in zip(x1.double().split(block, 1), x2.double().split(block), strict=True):
            total = (total.addmm_(left, right).view(torch.int64) & -(1 << (53 - bits))).view(torch.float64)
        return total.to(x1.dtype)

    return product


def cutting_its_output(x1, x2):
    bits = (x1.float() @ x2.float()).view(torch.int32)
    return (bits & -(1 << 13)).view(torch.float32).to(x1.dtype)


def splitting(length):
    """Each part of K is summed in fp32, and the parts in 16 bits."""
    return lambda x1, x2: reduce(torch.add, map(exact, x1.split(length, 1), x2.split(length)))


def in_fp32(terms):
    return terms.float().sum(0).to(terms.dtype)


def in_order(terms):
    return reduce(torch.add, terms)


def backwards(terms):
    return in_order(terms.flip(0))


def as_a_tree(terms):
    return terms[0] if len(terms) == 1 else as_a_tree(terms[::2]) + as_a_tree(terms[1::2])


def all_reduce_kernel(product=exact, total=in_fp32):
    def kernel(x1, x2, hcom, **_):
        group, term = process_group(hcom), product(x1, x2)
        terms = torch.zeros(group.size(), *term.shape)
        terms[group.rank()] = term
        dist.all_reduce(terms, group=group)
        return total(terms.to(x1.dtype))

    return kernel


npu_mm_all_reduce_base = all_reduce_kernel(splitting(128))
