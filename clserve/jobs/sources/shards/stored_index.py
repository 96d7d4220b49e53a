"""`_shards` in a job's output, which spares a resumed job from listing its shards again."""

import contextlib
import json
import zlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from clserve.jobs.sources.shards.headers import MEMBER, ShardIndex
from clserve.jobs.storage import StoragePath

NAME = "_shards"
_VERSION = 1

Indexes = dict[tuple[str, int], ShardIndex]  # by a shard's name and stat hash


def encode_indexes(indexes: Indexes, columns: Sequence[str]) -> bytes:
    """A compressed Arrow stream with a batch for each shard, and then its CRC-32."""
    notes = {"layout": json.dumps([_VERSION, *columns]), "shards": json.dumps(list(indexes))}
    dtype, sink = pa.binary(MEMBER.itemsize * len(columns)), pa.BufferOutputStream()
    schema = pa.schema({"id": pa.large_string(), "members": dtype}, notes)
    with pa.ipc.new_stream(sink, schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        for ids, members in indexes.values():
            packed = pa.Array.from_buffers(dtype, len(ids), [None, pa.py_buffer(members.tobytes())])
            writer.write_batch(pa.RecordBatch.from_arrays([ids, packed], schema=schema))
    return bytes(content := sink.getvalue()) + zlib.crc32(content).to_bytes(4)


def load_indexes(output: StoragePath, columns: Sequence[str]) -> Indexes:
    content = memoryview(file.read() if (file := output / NAME).kind() == "file" else b"")
    if zlib.crc32(content[:-4]).to_bytes(4) == content[-4:]:
        with contextlib.suppress(pa.ArrowException, KeyError):  # it is only a cache
            batches = pa.ipc.open_stream(pa.py_buffer(content[:-4]))
            if json.loads(batches.schema.metadata[b"layout"]) == [_VERSION, *columns]:
                shards = zip(json.loads(batches.schema.metadata[b"shards"]), batches, strict=True)
                return {(name, stat_hash): _index(batch, len(columns)) for (name, stat_hash), batch in shards}
    return {}


def _index(batch: pa.RecordBatch, columns: int) -> ShardIndex:
    members = np.frombuffer(batch["members"].buffers()[1] or b"", MEMBER, len(batch) * columns)
    return ShardIndex(batch["id"], members.reshape(len(batch), columns))
