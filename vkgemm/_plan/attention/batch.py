"""How a call's sequences lie in its operands: one to each batch entry, on pages, or packed end to end."""

from typing import NamedTuple

from vkgemm._plan.checks import check_integers
from vkgemm._plan.layout import Layout
from vkgemm._plan.plan import ceil_div

LEAST_PAGE = 16


class Batch(NamedTuple):
    sequences: int
    queries: int  # of each sequence, on average
    keys: int  # the most that one can have
    page: int  # 0 with no block table
    is_ragged: bool
    has_packed_keys: bool


def is_page_size(size: int) -> bool:
    return size >= LEAST_PAGE and not size & (size - 1)


def batch_of(q: Layout, k: Layout, lengths: Layout | None, table: Layout | None, offsets: Layout | None) -> Batch:
    """q and k have four axes."""
    (sequences, _, queries, _), (entries, _, keys, _) = q.shape, k.shape
    if offsets:
        check_integers("attention", q_offsets=offsets)
        if sequences != 1 or len(offsets.shape) != 1 or offsets.size < 2:
            raise ValueError(
                f"attention: a ragged batch takes q [1, hq, total, d] and q_offsets [b + 1], not {q.shape} and "
                f"{offsets.shape}"
            )
        sequences = offsets.size - 1
    average = ceil_div(queries, sequences) if offsets else queries
    if table:
        check_integers("attention", block_table=table)
        if len(table.shape) != 2 or table.shape[0] != sequences:
            raise ValueError(f"attention: block_table must be [{sequences}, most pages], not {table.shape}")
        if not is_page_size(keys):
            raise ValueError(
                f"attention: with a block_table, k {k.shape} must be [pages, hkv, page, d], and a page a power of two "
                f"from {LEAST_PAGE}"
            )
        return Batch(sequences, average, table.shape[1] * keys, keys, bool(offsets), False)
    is_packed = bool(offsets) and entries == 1 and (sequences > 1 or (not lengths and keys == queries))
    if is_packed and not lengths and keys != queries:
        raise ValueError(f"attention: {keys} packed keys for {queries} queries need kv_lengths")
    return Batch(sequences, average, keys, 0, bool(offsets), is_packed)
