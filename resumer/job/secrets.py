"""Recognise secrets, and keep their values out of everything that resumer records.

All patterns are here. How much a name says depends on where it stands: `KEY` is a secret in the environment, and
`--secret` in a command, but a script's own `key` or `secret` is as a rule its data.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from resumer.job import placeholders

HIDDEN = "<hidden>"

_NAME = re.compile(
    r"(^|_)(SECRETS?|PASS|KEY|CREDENTIALS?|AUTH|WEBHOOK|PAT|TOKEN)(_|$)|(PASSWORD|PASSWD|PASSPHRASE|APIKEY|_PWD)(_|$)"
)
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
_CREDENTIAL = (
    r"password|passwd|passphrase|authorization|(api|access|secret|private)[-_.]?keys?"
    r"|(api|access|auth|bearer|client|refresh|session|hf|hub|wandb|github)[-_.]?(token|secret)"
)
"""The endings that make a name a secret's, in a script as in a command or a file."""
_CREDENTIALS_NAME = re.compile(rf"(?i)({_CREDENTIAL})\Z")
# Narrower than for variables: `--sort-key` and `--pad_token` are no secrets.
_SERVICE = "api|access|auth|secret|private|hf|huggingface|hub|wandb|comet|neptune|mlflow|github|slack"
_KEY = rf"[\w.-]*({_CREDENTIAL}|secret|({_SERVICE})[-_.]?(key|token))|token"
_OPTION = re.compile(rf"(?i)--?({_KEY})")
# As an option with its value, as Hydra's `+wandb.api_key=...`, and inside JSON or a list of such pairs.
_KEY_AND_VALUE = re.compile(
    rf"""(?i)(?:^[-+]{{0,2}}|[,{{\s="'])(?:{_KEY})["']?(?:=|:\s*)["']?(?P<value>[^,\s"'}}]+)"""
)
_WHOLE_VALUE = re.compile(rf"(?is)[-+]{{0,2}}(?:{_KEY})=(?P<value>.+)")
_ASSIGNMENT = re.compile(r"(?:^|[=,\s])([A-Z][A-Z0-9_]*)=([^,\s]+)")
_PLACEHOLDER = re.compile(r"<hidden:(\w+)>")
_FILE_NAME = re.compile(
    r"(?i)(^|[._-])(credentials?|secrets?)([._-]|$)|^(token|kaggle)\.json$"
    r"|^\.(env|(.*[._-])?(env|token|key|pat|auth|history)$|.*(pass|passwd|password|netrc|npmrc|pypirc)$)"
)
_MAY_NAME_KEY = re.compile(r"(?i)(key|token|secret|credential|webhook|auth)s?_*$")
_RANDOM_LENGTH = 16
_RANDOM_WORD = re.compile(rf"(?=[A-Za-z]*[0-9])(?=[0-9]*[A-Za-z])[A-Za-z0-9]{{{_RANDOM_LENGTH}}}")
_LOOKUP_KEY = re.compile(r"(?!.*(openai|anthropic|wandb|comet|aws))[^A-Z]*keys?_*")
"""A script's name such as `cache_key`, whose value may be a hash."""
_BARE_KEY = re.compile(r"(?=[\w+/-]*[0-9])(?<![\w+/-])[\w+/-]{20,}")
_SETTING = re.compile(r"([\w.-]+)[:=](.+)")
_SEPARATOR = re.compile(r"""["']?[ \t]?([:=])[ \t]*["']?""")
_WORD = re.compile(r"""[^\s"',\[\]{}()]{2,}""")
_NO_LITERAL = re.compile(r"[$<%*/~].*|[0-9.]+")
_SHORTEST = 6  # Hiding "1" or "true" would garble all other text, and protect nothing.


def is_secret(name: str, value: str) -> bool:
    """Return whether a variable holds a secret. One that only names another variable does not."""
    if placeholders.is_one_variable(value):
        return False
    name = name.upper()
    named = _NAME.search(name) and not name.endswith(("_FILE", "_PATH", "_DIR", "_SOCK"))
    return len(value) >= _SHORTEST and bool(named or passwords_in(value))


@functools.lru_cache(4096)
def names_credential(name: str) -> bool:
    """Return whether whatever a script keeps under this name is a secret."""
    return bool(_CREDENTIALS_NAME.search(name[-40:]))


def is_scripts_secret(name: str, value: str) -> bool:
    """Return whether the text that a script keeps under this name is a secret."""
    if passwords_in(value) and len(value.split()) == 1:  # A document may quote such a URL.
        return True
    if len(value) < _SHORTEST:
        return False
    return names_credential(name) or (looks_like_key(name, value) and not _LOOKUP_KEY.fullmatch(name))


def in_script(name: str, texts: Collection[str]) -> list[str]:
    """Return the secrets among the texts that a script keeps under one name. There may be millions of them."""
    if names_credential(name):
        suspects = texts
    elif _MAY_NAME_KEY.search(name) and not _LOOKUP_KEY.fullmatch(name):
        suspects = [text for text in texts if len(text) >= _RANDOM_LENGTH or "@" in text]
    else:
        suspects = [text for text in texts if "@" in text]
    return [text for text in suspects if is_scripts_secret(name, text)]


def looks_like_key(name: str, value: str) -> bool:
    """Return whether this is a long random word, under a name that could also be harmless, such as `token`."""
    return bool(_MAY_NAME_KEY.search(name) and _RANDOM_WORD.search(value)) and len(value.split()) == 1


def passwords_in(text: str) -> list[str]:
    """Return the passwords of the URLs in the text."""
    if "://" not in text:
        return []
    return [
        password for password in _PASSWORD_IN_URL.findall(text) if not placeholders.is_one_variable(password)
    ]


def among(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if is_secret(name, value)}


def without_hidden(env: Mapping[str, str]) -> dict[str, str]:
    """Return a recorded job's variables, less the secrets, of which it has only the names."""
    return {name: value for name, value in env.items() if value != HIDDEN}


def hidden_in(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables as a run records them."""
    return {**env, **dict.fromkeys(among(env), HIDDEN)}


def hide(text: str, env: Mapping[str, str]) -> str:
    for value in sorted(set(among(env).values()) - {HIDDEN}, key=len, reverse=True):
        text = text.replace(value, HIDDEN)
    return text


def hide_arguments(words: Sequence[str], env: Mapping[str, str]) -> list[str]:
    return [_PLACEHOLDER.sub(HIDDEN, word) for word in conceal(words, env, "ARGS")[0]]


def conceal(
    words: Sequence[str], env: Mapping[str, str], label: str, count: int | None = None
) -> tuple[list[str], dict[str, str]]:
    """Return a command with a placeholder for each secret in it, and the variables from which `reveal` fills those in.

    Only the first `count` words are searched for what they mark as a secret.
    """
    known = {value: name for name, value in among(env).items() if not name.startswith("RESUMER_")}
    for number, value in enumerate(_spelled_out(words[:count]), 1):
        if len(value) >= _SHORTEST and not value.startswith(("<hidden", "<env.", "${")):
            known.setdefault(value, f"RESUMER_{label}_SECRET_{number}")
    known.pop(HIDDEN, None)
    if not known:
        return list(words), {}
    used: dict[str, str] = {}

    def placeholder(match: re.Match[str]) -> str:
        used[known[match[0]]] = match[0]
        return f"<hidden:{known[match[0]]}>"

    pattern = re.compile("|".join(map(re.escape, sorted(known, key=len, reverse=True))))
    return [pattern.sub(placeholder, word) for word in words], used


def conceal_script(text: str, env: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """Do as `conceal` does, for a shell's text. A word that only names a variable is no secret there."""
    words = [re.sub(r"""["']""", "", word) for word in text.split()]
    literal = ["-" if "$" in word else word for word in words]
    concealed, used = conceal([*literal, text], env, "SCRIPT", count=len(literal))
    return concealed[-1], used


def reveal(words: Sequence[str], env: Mapping[str, str]) -> list[str]:
    return [_PLACEHOLDER.sub(lambda match: env.get(match[1], match[0]), word) for word in words]


def is_secret_file(name: str) -> bool:
    """Return whether a file or folder is named as those are that hold keys."""
    return bool(_FILE_NAME.search(name))


def are_in(text: str, *, bare: bool = False) -> bool:
    """Return whether a file's text spells out a secret, as a setting, an option, a URL's password or a PEM key.

    With `bare`, a key that stands alone counts too.
    """
    if "PRIVATE KEY-----" in text or (bare and _BARE_KEY.search(text)):
        return True
    words = _WORD.findall(_SEPARATOR.sub(r"\1", text))
    if any(looks_like_key(*setting.groups()) for setting in filter(None, map(_SETTING.fullmatch, words))):
        return True
    return any(len(value) >= _SHORTEST and not _NO_LITERAL.fullmatch(value) for value in _spelled_out(words))


def _spelled_out(words: Sequence[str]) -> Iterator[str]:
    """Yield the values that a command itself marks as secret."""
    for before, word in zip(["", *words], words, strict=False):
        if _OPTION.fullmatch(before) and not word.startswith("-"):
            yield word
        elif whole := _WHOLE_VALUE.fullmatch(word):
            yield whole["value"]
        else:
            yield from (match["value"] for match in _KEY_AND_VALUE.finditer(word))
        yield from (value for name, value in _ASSIGNMENT.findall(word) if is_secret(name, value))
        yield from passwords_in(word)
