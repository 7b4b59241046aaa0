"""Which of the values that a loop has changed count as secrets."""

import collections

import pytest

from resumer.job import secrets
from resumer.snapshot import redaction

KEY = "madeUp0123456789abcdef"


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        *(
            (name, KEY, True)
            for name in ("TOKEN", "SECRET", "SLACK_TOKEN", "OPENAI_KEY", "id_token", "Token")
        ),
        ("openai_key", f"sk-{KEY}", True),
        ("api_keys", [KEY], True),
        ("password", "hunter2", True),
        ("Authorization", f"Bearer {KEY}", True),
        ("database", f"postgres://me:{KEY}@localhost/runs", True),
        ("text", "Log in at ftp://guest:guest@localhost, and wait.", False),
        ("token", "internationalization", False),
        ("pad_token", "<|endoftext|>", False),
        ("tokens", ["The", "year", "2024"], False),
        ("key", "model.layers.12.self_attn.q_proj.weight", False),
        ("cache_key", "9e107d9d372bb6826bd81d3542a419d6", False),
        ("__key__", "9e107d9d372bb6826bd81d3542a419d6", False),
    ],
)
def test_a_secret_is_left_out_and_a_models_own_tokens_and_keys_are_not(name, value, is_secret):
    _, stored = redaction.without_secrets([name, value], {})
    assert isinstance(stored, redaction.Secret) if is_secret else stored is value


@pytest.mark.parametrize("line", [f"  key: {KEY}", f"openai_key: {KEY}", f"slack_bot_token = '{KEY}'"])
def test_a_file_with_a_key_under_any_such_name_holds_a_secret(line):
    assert secrets.are_in(line) and not secrets.are_in(line.replace(KEY, "image"))


URL = f"postgres://me:{KEY}@localhost/runs"


@pytest.mark.parametrize("kind", [list, tuple, set, frozenset, collections.deque])
@pytest.mark.parametrize("other", ["none", None, 7])
@pytest.mark.parametrize(
    ("name", "secret"),
    [("api_keys", "hunter2"), ("tokens", KEY), ("hosts", URL), ("hosts", (1, [URL])), ("api_keys", b"raw")],
)
def test_a_secret_is_found_anywhere_in_a_collection(kind, other, name, secret):
    if kind in (set, frozenset) and isinstance(secret, tuple):
        secret = (1, (URL,))
    _, stored = redaction.without_secrets([name, kind([other, secret, other])], {})
    assert isinstance(stored, redaction.Secret)


def test_a_collection_whose_secrets_have_markers_is_stored_even_if_it_holds_itself():
    keys = ["none", KEY, "none"]
    keys += [keys, (keys,)]
    assert redaction.without_secrets(["api_keys", keys], {KEY: "\0env.KEY\0"})[1] is keys
    keys.insert(1, KEY.encode())
    assert isinstance(redaction.without_secrets(["seen", keys], {KEY: "\0env.KEY\0"})[1], redaction.Secret)


@pytest.mark.parametrize("option", ["--refresh-token", "--api_keys", "--wandb_key", "--secret", "--token"])
def test_the_value_of_an_option_that_names_a_secret_is_hidden(option):
    assert secrets.hide_arguments([option, "hunter2"], {}) == [option, secrets.HIDDEN]
