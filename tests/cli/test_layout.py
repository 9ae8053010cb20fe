"""Markdown as the chat shows it."""

import wcwidth
from prompt_toolkit.formatted_text import ANSI, to_formatted_text

from rho_fsm.cli._chat._layout import rendered


def lines(text, width):
    return wcwidth.strip_sequences(rendered(text, width)).split("\n")


def styles_of(letter, text, width=40):
    fragments = to_formatted_text(ANSI(rendered(text, width)))
    return next(set(style.split()) for style, shown in fragments if shown == letter)


def test_lists_and_quotes_wrap_under_their_own_text():
    text = "9. one two three four\n   - five six seven\n10. ten\n11.\n\n> eight nine ten eleven"
    assert lines(text, 16) == [
        "9. one two three",
        "   four",
        "   • five six",
        "     seven",
        "10. ten",
        "11. ",
        "",
        "│ eight nine ten",
        "│ eleven",
    ]


def test_a_table_fits_by_wrapping_its_widest_column():
    text = "| item | USD |\n|---|--:|\n| 日本 | 5 |\n| a long name for it | 120 |\n| | |"
    assert lines(text, 16) == [
        "item         USD",
        "───────────  ───",
        "日本           5",
        "a long name  120",
        "for it",
    ]


def test_styles_nest_and_end():
    text = "**a *b* `c` d** e"
    assert styles_of("b", text) == {"bold", "italic"}
    assert styles_of("c", text) == {"bold", "ansicyan"}
    assert "bold" in styles_of("d", text, width=4)
    assert not styles_of("e", text) & {"bold", "italic", "ansicyan"}


def test_code_keeps_its_lines():
    code = ["", "if long_name_one or long_name_two:", "", "    pass"]
    text = "\n".join(["```python", *code, "```"])
    assert lines(text, 20) == code
    assert styles_of("p", text) == {"ansicyan"}


def test_emphasis_nested_too_deeply_is_shown_as_written():
    text = "*" * 1200 + "a" + "*" * 1200
    assert rendered(text, 40) == text


def test_a_link_shows_where_it_leads():
    text = "[docs](http://a.example) <http://b.example>  \n![chart](c.png)"
    assert lines(text, 60) == ["docs (http://a.example) http://b.example", "chart (c.png)"]
