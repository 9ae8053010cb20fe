"""A tool's result may be a document."""

import pytest

from rho_fsm import Agent, ToolOutput
from rho_fsm.errors import ConfigError
from rho_fsm.messages import File, Text
from rho_fsm.testing import ScriptedProvider, call

PDF = b"%PDF-1.7\n\xe2\xe3\xcf\xd3\n%%EOF"


def result_of(value, **options):
    def invoice() -> object:
        """Fetch the invoice."""
        return value

    provider = ScriptedProvider([call("invoice"), "Done."])
    Agent("scripted", provider=provider, tools=[invoice], **options).run_sync("Fetch it.")
    return provider.requests[-1].messages[-1]


@pytest.mark.parametrize("value", [PDF, File.load(PDF), ToolOutput("", files=[File.load(PDF)])])
def test_a_pdf_reaches_the_model_as_a_document(value):
    assert result_of(value).content == (Text(""), File.load(PDF))


def test_a_text_file_is_the_results_text():
    assert result_of(File.load(b"total,5")).content == (Text("total,5"),)


def test_a_document_is_kept_in_the_session_file(tmp_path):
    result_of(PDF, session=tmp_path / "s.jsonl")
    kept = [
        e.message
        for e in Agent(
            "scripted", provider=ScriptedProvider([]), session=tmp_path / "s.jsonl"
        ).entries
        if e.type == "message"
    ]
    assert kept[2].content[1] == File.load(PDF)


def test_a_file_of_another_kind_is_an_error_of_unknown_outcome():
    result = result_of(File.load(b"PK\x03\x04\x00\xff"))
    assert result.is_error and result.outcome == "unknown"


def test_a_bare_path_in_files_is_refused_with_the_fix():
    with pytest.raises(ConfigError, match=r"File\.load"):
        ToolOutput("", files=["invoice.pdf"])
