import sys

import pytest

from rho_fsm.errors import ConfigError, MissingExtraError
from rho_fsm.policy import Price
from rho_fsm.providers._catalog import lookup
from rho_fsm.providers._registry import PREFIXES, resolve
from rho_fsm.providers._vendors import VENDORS
from tests.providers.rig import ask


@pytest.mark.parametrize("prefix", VENDORS)
def test_a_prefix_gives_its_vendors_provider(prefix, monkeypatch):
    monkeypatch.setenv(f"{prefix.upper()}_API_KEY", "k")
    provider, name = resolve(f"{prefix}:org/model:7b")
    api = {"openai": "openai-responses", "anthropic": "anthropic-messages"}
    api["gemini"] = "google-generative-ai"
    assert (provider.name, name) == (prefix, "org/model:7b")
    assert provider.api == api.get(prefix, "openai-completions")


@pytest.mark.parametrize(
    ("model", "guess"),
    [
        ("antropic:x", "anthropic:x"),
        ("OpenAI:x", "openai:x"),
        ("openai/gpt-5", "openai:gpt-5"),
        ("google:x", "gemini:x"),
        ("claude-sonnet-5-5", "anthropic:claude-sonnet-5-5"),
        *[(model, None) for model in ("", "openai:", "zzz:x", "zzz")],
    ],
)
def test_an_unknown_prefix_is_refused_with_the_known_ones(model, guess):
    with pytest.raises(ConfigError) as caught:
        resolve(model)
    assert ", ".join(PREFIXES) in str(caught.value)
    assert f"mean {guess!r}" in str(caught.value) if guess else "mean" not in str(caught.value)


def test_the_catalog_knows_published_models_only():
    pytest.importorskip("genai_prices")
    price, window = lookup("anthropic", "claude-3-5-haiku-20241022")
    assert (price, window) == (Price(0.8, 4, 0.08, 1), 200_000)
    assert lookup("gemini", "gemini-2.5-pro")[0].input > 0
    assert lookup("openai", "no-such-model") == (None, None)
    assert lookup("ollama", "gpt-4o") == lookup("host:80/v1", "gpt-4o") == (None, None)


def test_without_the_catalog_a_price_is_unknown(monkeypatch):
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    assert lookup.__wrapped__("openai", "gpt-4o") == (None, None)


def test_a_local_model_without_its_extra_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    with pytest.raises(MissingExtraError, match=r"\[local\]"):
        resolve("local:model.gguf")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("missing.gguf", "cannot read"),
        ("a/b/missing.gguf", "cannot read"),
        ("./x/y/missing.gguf", "cannot read"),
        ("a", "cannot read"),
        ("text.gguf", "not a GGUF file"),
    ],
)
def test_a_local_file_that_is_no_model_is_refused_at_once(name, cause, tmp_path, monkeypatch):
    pytest.importorskip("xllamacpp")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a" / "b").mkdir(parents=True)
    (tmp_path / "text.gguf").write_text("hello")
    with pytest.raises(ConfigError, match=cause):
        resolve(f"local:{name}")


def test_a_damaged_local_model_fails_for_good(tmp_path):
    pytest.importorskip("xllamacpp")
    (tmp_path / "torn.gguf").write_bytes(b"GGUF\x03\0\0\0")
    error = ask(resolve(f"local:{tmp_path / 'torn.gguf'}")[0]).error
    assert (error.kind, "torn.gguf" in str(error)) == ("fatal", True)
