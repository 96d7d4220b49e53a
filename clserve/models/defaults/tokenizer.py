"""A repository's tokenizer, as a `tokenizer.json` on this machine with its configuration beside it."""

import hashlib
import json
import posixpath
from pathlib import Path
from typing import Any

from clserve.cache import cache_folder, write_atomically
from clserve.errors import SpecError
from clserve.models.repository import Repository

TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"

_VOCABULARY = "vocab.txt"
_LIKE_BERT = "bert", "distilbert", "electra"
_SPECIAL_TOKENS = "unk_token", "sep_token", "cls_token", "pad_token", "mask_token"
# transformers' names for the settings of BERT's normaliser, and those of the tokenizers library.
_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


class UnusableTokenizer(SpecError):
    """Its message is the reason, without the repository's name."""


def tokenizer_file(repository: Repository, name: str = TOKENIZER) -> Path:
    config = repository.config(posixpath.join(posixpath.dirname(name), TOKENIZER_CONFIG))
    if name == TOKENIZER and name not in repository.files:
        return _from_vocabulary(repository, config)
    # transformers builds BERT's normaliser from the configuration, whatever the tokenizer's own file says.
    normalizer = repository.config(name).get("normalizer") or {}
    for key, own in _BERT_SETTINGS.items():
        if None not in (config.get(key), normalizer.get(own)) and config[key] != normalizer[own]:
            raise UnusableTokenizer(f"its {name} and {TOKENIZER_CONFIG} disagree about {key}")
    return repository.path(name)


def _from_vocabulary(repository: Repository, config: dict[str, Any]) -> Path:
    """Many older repositories of BERT have only the list of their tokens."""
    from tokenizers import BertWordPieceTokenizer

    kind = str(config.get("tokenizer_class") or repository.config().get("model_type"))
    if _VOCABULARY not in repository.files or kind.partition("Tokenizer")[0].lower() not in _LIKE_BERT:
        raise UnusableTokenizer(f"it has no {TOKENIZER}")
    named = repository.config("special_tokens_map.json") | {key: x for key, x in config.items() if x}
    special = {key: _text(named[key]) for key in _SPECIAL_TOKENS if key in named}
    settings = {own: config[key] for key, own in _BERT_SETTINGS.items() if key in config}
    vocabulary = str(repository.path(_VOCABULARY))
    try:
        tokenizer = BertWordPieceTokenizer(vocabulary, **special, **settings)
    except Exception as error:  # the library raises nothing narrower
        raise UnusableTokenizer(f"its {_VOCABULARY} cannot be read ({error})") from None
    added = {*repository.config("added_tokens.json"), *map(_text, named.get("added_tokens_decoder", {}).values())}
    added.update(map(_text, named.get("additional_special_tokens") or named.get("extra_special_tokens") or ()))
    if others := added - {token.content for token in tokenizer.get_added_tokens_decoder().values()}:
        raise UnusableTokenizer(f"it has no {TOKENIZER}, and adds tokens such as {min(others)!r}")
    try:
        return _cached({TOKENIZER_CONFIG: json.dumps(config), TOKENIZER: tokenizer.to_str()}) / TOKENIZER
    except OSError as error:
        raise UnusableTokenizer(f"its {TOKENIZER} cannot be made in CLSERVE_CACHE_DIR ({error.strerror})") from None


def _text(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _cached(files: dict[str, str]) -> Path:
    folder = cache_folder() / "models" / f"tokenizer-{hashlib.sha256(json.dumps(files).encode()).hexdigest()}"
    for name, content in files.items():
        if not (folder / name).is_file():
            write_atomically(folder / name, content)
    return folder
