"""A text model's tokenizer and length, and the pooling and normalisation of sentence-transformers."""

import json
import posixpath
import re
from pathlib import Path
from typing import Any

from clserve.models.defaults.values import Defaults, Refusal
from clserve.models.repository import Repository

_TOKENIZER, _TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
# The first releases of sentence-transformers named this file after the architecture.
_ENCODER_CONFIG = re.compile(r"sentence_[\w-]+_config\.json")
_UNLIMITED = 1 << 30  # transformers writes 1e30 for no limit
_TOKEN_OUTPUTS = {"last_hidden_state", "token_embeddings"}
_OLD_POOLING_KEYS = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls"}
_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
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
    limits = repository.config(_TOKENIZER_CONFIG).get("model_max_length"), max_positions(repository.config())
    return min((int(limit) for limit in limits if limit and limit < _UNLIMITED), default=None)


def tokenizer_file(repository: Repository) -> Path:
    """Also downloads the configuration beside it, which has its length and its padding token."""
    name = repository.chosen_file or _TOKENIZER
    repository.config(posixpath.join(posixpath.dirname(name), _TOKENIZER_CONFIG))
    return repository.path(name)


def _tokenizer(repository: Repository, arguments: dict[str, Any]) -> str | Refusal:
    if _TOKENIZER not in repository.files:
        return Refusal(f"it has no {_TOKENIZER}")
    config = repository.config(_TOKENIZER_CONFIG)
    if changed := sorted(name for name, value in arguments.items() if config.get(name) != value):
        return Refusal(f"it changes its tokenizer's {changed[0]}")
    if repository.config().get("model_type", "").startswith("siglip"):
        return Refusal("it pads each text to one length, without a mask")
    # transformers builds BERT's normaliser from the configuration, whatever the tokenizer's own file says.
    normalizer = repository.config(_TOKENIZER).get("normalizer") or {}
    for key, own in _BERT_SETTINGS.items() if normalizer.get("type") == "BertNormalizer" else ():
        if config.get(key) not in (None, normalizer.get(own)) and normalizer.get(own) is not None:
            return Refusal(f"its {_TOKENIZER} and {_TOKENIZER_CONFIG} disagree about {key}")
    return str(repository.path(_TOKENIZER))


def _change_to_text(repository: Repository, encoder: dict[str, Any]) -> str | None:
    """What sentence-transformers does to a text before tokenizing it."""
    settings = repository.config("config_sentence_transformers.json")
    if prompt := (settings.get("prompts") or {}).get(settings.get("default_prompt_name")):
        return f"it puts the prompt {prompt!r} before each text"
    if encoder.get("processing_kwargs") or "message" in encoder.get("modality_config", {}):
        return "it formats each text before tokenizing it"
    if encoder.get("do_lower_case"):
        normalizer = json.dumps(repository.config(_TOKENIZER).get("normalizer"))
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
