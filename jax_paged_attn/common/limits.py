"""The largest sizes that the package accepts. Each is checked before any memory is allocated."""

import jax
import psutil
from jax.extend.backend import get_default_device

from jax_paged_attn.common import compat
from jax_paged_attn.common.units import in_units

MAX_TOKENS = 2**24  # The rows of a batch.
MAX_SEQS = 2**20
MAX_STATES = 2**24
MAX_KV_LEN = 2**30  # Leaves room in int32 for a position plus a block.
MAX_TABLE_ENTRIES = 2**28
MAX_HEADS = MAX_HEAD_DIM = MAX_LAYERS = 2**16
MAX_TOP_K = MAX_BLOCK = 2**20
MAX_PLOTTED_PAGES, MAX_PLOTTED_WEIGHTS = 2**18, 2**27


def check_table(seqs: int, width: int) -> None:
    if seqs * width > MAX_TABLE_ENTRIES:
        raise ValueError(
            f"a page_table of max_seqs={seqs} by max_pages={width} has {seqs * width} entries, "
            f"but must have at most {MAX_TABLE_ENTRIES}; use larger pages"
        )


def check_fits(what: str, nbytes: int) -> None:
    """Refuses an array that is about to be made on the CPU, and is larger than its memory.

    An accelerator refuses what it cannot hold. The host overcommits, and the process is then killed
    when it first touches the memory.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if compat.is_tracing() or (mesh.abstract_device or get_default_device()).platform != "cpu":
        return
    if nbytes > (total := psutil.virtual_memory().total):
        raise ValueError(
            f"{what} would take {in_units(nbytes)}, but this machine has {in_units(total)}"
        )
