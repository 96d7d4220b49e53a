"""A text model's tokenizer and length, and the pooling and normalisation of sentence-transformers."""

import json
import posixpath
import re
from typing import Any

from clserve.models.defaults.tokenizer import TOKENIZER, TOKENIZER_CONFIG, UnusableTokenizer, tokenizer_file
from clserve.models.defaults.values import Defaults, Refusal
from clserve.models.repository import Repository

# The first releases of sentence-transformers named this file after the architecture.
_ENCODER_CONFIG = re.compile(r"sentence_[\w-]+_config\.json")
_UNLIMITED = 1 << 30  # transformers writes 1e30 for no limit
_TOKEN_OUTPUTS = {"last_hidden_state", "token_embeddings"}
_OLD_POOLING_KEYS = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls"}
# Their positions start after the padding token's.
_OFFSET_POSITIONS = "camembert", "longformer", "mpnet", "roberta", "xlm-roberta"


def text_defaults(repository: Repository, outputs: list[str]) -> Defaults:
    named = sorted(filter(_ENCODER_CONFIG.fullmatch, repository.files))
    encoder = repository.config(named[0]) if named else {}
    arguments = dict(encoder.get("tokenizer_args") or encoder.get("processor_kwargs") or {})
    length = arguments.pop("model_max_length", None) or encoder.get("max_seq_length") or _max_length(repository)
    defaults = Defaults(tokenizer=_tokenizer(repository, arguments)) | ({"max_length": length} if length else {})
    if reason := _change_to_text(repository, encoder):
        defaults["preprocess"] = Refusal(reason)
    if _TOKEN_OUTPUTS.intersection(outputs):
        defaults |= _embedding(repository)
    return defaults


def max_positions(config: dict[str, Any]) -> int | None:
    """The longest text that a model's table of positions allows."""
    positions = config.get("text_config", config).get("max_position_embeddings") or config.get("n_positions") or 0
    return positions - 2 * (config.get("model_type") in _OFFSET_POSITIONS) if positions > 0 else None


def _max_length(repository: Repository) -> int | None:
    limits = repository.config(TOKENIZER_CONFIG).get("model_max_length"), max_positions(repository.config())
    return min((int(limit) for limit in limits if limit and limit < _UNLIMITED), default=None)


def _tokenizer(repository: Repository, arguments: dict[str, Any]) -> str | Refusal:
    config = repository.config(TOKENIZER_CONFIG)
    if changed := sorted(name for name, value in arguments.items() if config.get(name) != value):
        return Refusal(f"it changes its tokenizer's {changed[0]}")
    if repository.config().get("model_type", "").startswith("siglip"):
        return Refusal("it pads each text to one length, without a mask")
    try:
        return str(tokenizer_file(repository))
    except UnusableTokenizer as error:
        return Refusal(str(error))


def _change_to_text(repository: Repository, encoder: dict[str, Any]) -> str | None:
    """What sentence-transformers does to a text before tokenizing it."""
    settings = repository.config("config_sentence_transformers.json")
    if prompt := (settings.get("prompts") or {}).get(settings.get("default_prompt_name")):
        return f"it puts the prompt {prompt!r} before each text"
    if encoder.get("processing_kwargs") or "message" in encoder.get("modality_config", {}):
        return "it formats each text before tokenizing it"
    if encoder.get("do_lower_case"):
        normalizer = json.dumps(repository.config(TOKENIZER).get("normalizer"))
        if '"lowercase": true' not in normalizer and '"Lowercase"' not in normalizer:
            return "it puts each text in lower case, which its tokenizer does not"
    return None


def _embedding(repository: Repository) -> Defaults:
    if not (modules := repository.config("modules.json", list)):
        return {}  # nothing says how the model was trained to be pooled
    # A repository's own module may have the name of one of the library's.
    kinds = [
        module["type"].rpartition(".")[2] if module["type"].startswith("sentence_transformers.") else module["type"]
        for module in modules
    ]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        return {"pooling": Refusal(f"its modules are {', '.join(kinds)}")}
    defaults = Defaults(normalize=True) if "Normalize" in kinds else Defaults()
    if size := repository.config("config_sentence_transformers.json").get("truncate_dim"):
        return defaults | {"pooling": Refusal(f"it keeps only the first {size} numbers of an embedding")}
    return defaults | {"pooling": _pooling(repository, posixpath.join(modules[1]["path"], "config.json"))}


def _pooling(repository: Repository, file: str) -> str | Refusal:
    if file not in repository.files:
        return Refusal(f"it has no {file}")
    config = repository.config(file)
    old = [
        _OLD_POOLING_KEYS.get(key, key) for key, is_on in config.items() if key.startswith("pooling_mode_") and is_on
    ]
    has_prompt = repository.config("config_sentence_transformers.json").get("default_prompt_name")
    if has_prompt and not config.get("include_prompt", True):
        return Refusal("it pools without its prompt's tokens")
    modes = config.get("pooling_mode") or old or "mean"
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    return mode if mode in ("mean", "cls") else Refusal(f"it pools with {mode}")
