"""Which of the values that a loop has changed count as secrets."""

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
