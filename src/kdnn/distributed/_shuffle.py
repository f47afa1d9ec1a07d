"""Send messages, which are tuples of arrays, from some tasks to others through Dask's shuffle.

A message is one row of a data frame, so the shuffle does no work for each point, and has only as many tasks as there
are senders and destinations.
"""

import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow

type Message = tuple[np.ndarray, ...]

# Dask's task shuffle has one stage for up to this many partitions.
_MAX_SINGLE_STAGE_PARTITIONS = 32
_MIN_BYTES_PER_TASK = 1 << 20


def pack_messages(sender: int, messages: Iterable[tuple[int, Message]]) -> pd.DataFrame:
    """Each item of `messages` is a destination and its message."""
    by_destination = dict(messages)
    contents = pd.Series(np.fromiter(by_destination.values(), object), dtype=object)
    return pd.DataFrame({"to": np.fromiter(by_destination, np.int64), "sender": np.int64(sender), "content": contents})


def _serialize_messages(outbox: pd.DataFrame) -> pd.DataFrame:
    contents = [pickle.dumps(message, protocol=5) for message in outbox["content"]]
    return outbox.assign(content=pd.Series(contents, dtype=object))


def unpack_messages(inbox: pd.DataFrame) -> list[Message]:
    """Return the messages in the order of their senders."""
    # Arrow would keep the memory that the shuffle has freed, and Dask would count it against the worker's limit.
    pyarrow.default_memory_pool().release_unused()
    contents = inbox.sort_values("sender")["content"]
    return [pickle.loads(content) if isinstance(content, bytes) else content for content in contents]


def concatenate_messages(messages: list[Message]) -> Message:
    return tuple(map(np.concatenate, zip(*messages, strict=True)))


def shuffle_messages(outboxes: Sequence[Any], destination_count: int, byte_count: float = 0) -> list[Any]:
    """Return each destination's delayed inbox, from delayed results of `pack_messages` with about `byte_count` bytes.

    The default shuffle copies each byte many times, so a few large messages are faster with a task for each.
    """
    use_tasks = (
        max(len(outboxes), destination_count) <= _MAX_SINGLE_STAGE_PARTITIONS
        and byte_count >= _MIN_BYTES_PER_TASK * len(outboxes) * destination_count
    )
    partitions = list(outboxes if use_tasks else map(dask.delayed(_serialize_messages), outboxes))
    with dask.config.set({"dataframe.convert-string": False}):
        frame, divisions = dd.from_delayed(partitions, meta=pack_messages(0, [])), list(range(destination_count + 1))
        return frame.set_index("to", divisions=divisions, shuffle_method="tasks" if use_tasks else None).to_delayed()
