"""Loads a job's tokenizer, and matches it with the model's inputs and outputs."""

import hashlib
import json
from typing import Any

from clserve.errors import InputError
from clserve.graph.model import Model, model_inputs
from clserve.jobs.spec import JobSpec
from clserve.jobs.storage import StoragePath, locate, reason
from clserve.jobs.transforms.adapter import InputAdapter
from clserve.jobs.transforms.text import IDS, MASK, ROLES, TYPES, TextBatcher
from clserve.ops import Op
from clserve.ops.interface import layers_of

_DEFAULT_LENGTH = 512
_NO_LIMIT = 1 << 20  # transformers writes 1e30 for a model without one
_PAD_TOKENS = ("[PAD]", "<pad>")
_OTHER_NAMES = {"input_mask": MASK, "segment_ids": TYPES}  # as in the first exports of BERT


def load_tokenizer(spec: JobSpec, op: Op, has_pairs: bool) -> tuple[TextBatcher, dict[str, Any]]:
    """Also gives the manifest's settings for it."""
    from tokenizers import Tokenizer

    if spec.tokenizer is None:
        raise InputError("the input is text. Give --tokenizer")
    file = locate(spec.tokenizer)
    try:
        file = file / "tokenizer.json" if file.kind() == "folder" else file
        content = json.loads(file.read())
        config = _read_config(file.parent / "tokenizer_config.json")
        tokenizer = Tokenizer.from_str(json.dumps(content))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"the tokenizer {file} cannot be read: {reason(error)}. Expected a tokenizer.json") from error
    inputs, fixed_length = _match_inputs(spec, op)
    truncation = tokenizer.truncation or {}
    lengths = spec.max_length, fixed_length, config.get("model_max_length"), truncation.get("max_length")
    max_length = next((each for each in lengths if isinstance(each, int) and each < _NO_LIMIT), _DEFAULT_LENGTH)
    if fixed_length and max_length > fixed_length:
        raise InputError(f"the model takes exactly {fixed_length} tokens, but --max-length is {max_length}")
    if max_length <= (special := tokenizer.num_special_tokens_to_add(has_pairs)):
        raise InputError(f"--max-length {max_length} leaves no room for text beside the {special} special tokens")
    pad_id, side = _pad_id(tokenizer, config), config.get("truncation_side") or truncation.get("direction", "right")
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_length, direction=side)
    content |= {"truncation": side, "padding": pad_id}
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    batcher = TextBatcher(tokenizer, inputs, pad_id, fixed_length or max_length, is_length_fixed=bool(fixed_length))
    return batcher, {"tokenizer": digest, "max_length": max_length}


def _read_config(file: StoragePath) -> dict[str, Any]:
    return dict(json.loads(file.read())) if file.kind() == "file" else {}


def _pad_id(tokenizer: Any, config: dict[str, Any]) -> int:
    """Any token serves a model that only heeds the mask, but some look for this one."""
    named = config.get("pad_token")
    tokens = named.get("content") if isinstance(named, dict) else named, (tokenizer.padding or {}).get("pad_token")
    ids = (tokenizer.token_to_id(token) for token in (*tokens, *_PAD_TOKENS) if token)
    return next((each for each in ids if each is not None), 0)


def _match_inputs(spec: JobSpec, op: Op) -> tuple[dict[str, Any], int | None]:
    """The name and dtype of the input for each role, and the length that the model fixes."""
    declared = model_inputs(first) if isinstance(first := layers_of(op)[0], Model) else []
    by_role = {_OTHER_NAMES.get(each.name, each.name): each for each in declared}
    if len(declared) == 1 and declared[0].dtype.kind in "iu":
        by_role = {IDS: declared[0]}
    if IDS not in by_role or by_role.keys() - ROLES:
        raise InputError(
            f"--tokenizer gives the inputs {list(ROLES)}, but {op.label} takes {[each.name for each in declared]}. "
            "Make those with --preprocess"
        )
    length = next((each.sizes[-1] for each in declared if each.sizes and each.sizes[-1]), None)
    if MASK not in by_role and (not length or spec.pooling == "mean"):
        raise InputError(
            f"{op.label} has no input {MASK!r}, so padding would change its results. "
            "Export it with one, or tokenize in --preprocess"
        )
    return {role: (each.name if len(declared) > 1 else None, each.dtype) for role, each in by_role.items()}, length


def check_length(batcher: TextBatcher, adapter: InputAdapter) -> None:
    """Names the likely cause, if the model takes short rows but not the longest."""
    rows = adapter.declared_rows or 1
    try:
        adapter.adapt(batcher.schema(batcher.max_length), rows)
    except InputError as error:
        if batcher.is_length_fixed:
            raise
        adapter.adapt(batcher.schema(min(4, batcher.max_length)), rows)
        raise InputError(f"{error} Give a --max-length below {batcher.max_length}") from None


def token_axes(batcher: TextBatcher, adapter: InputAdapter, rows: int) -> dict[str, tuple[int, ...]]:
    """For each output that has any, the axes with an element for each token."""
    length = batcher.max_length
    longer = adapter.adapt(batcher.schema(length), rows).outputs
    if batcher.is_length_fixed:  # a last axis of that size may as well be an embedding
        return {name: (1,) for name, y in longer.items() if len(y.shape) > 2 and y.shape[1] == length}
    axes, shorter = {}, adapter.adapt(batcher.schema(half := max(length // 2, 1)), rows).outputs
    for name, y in longer.items():
        sizes = list(zip(y.shape, shorter[name].shape, strict=False))
        if any(a != b and (a, b) != (length, half) for a, b in sizes):
            raise InputError(
                f"the output {name!r} has the shape {y.shape[1:]} for {length} tokens, so its padding cannot be cut "
                "off. Choose others with --outputs"
            )
        if found := tuple(axis for axis, (a, b) in enumerate(sizes) if a != b):
            axes[name] = found
    return axes
