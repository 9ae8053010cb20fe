import base64

import pytest

from rho_fsm.errors import ConfigError
from rho_fsm.formats.attachments import load_file, load_files
from rho_fsm.messages import FILE_BYTES, IMAGE_BYTES, File, Image, ToolOutput, load_images

PNG, JPEG, PDF = b"\x89PNG\r\n\x1a\n\0\0", b"\xff\xd8\xff\xe0\0", b"%PDF-1.7\n%%EOF"


def b64(data):
    return base64.b64encode(data).decode()


def test_a_files_type_comes_from_its_contents(tmp_path):
    (path := tmp_path / "report é.txt").write_bytes(PDF)
    assert load_file(path) == load_file(str(path)) == File(b64(PDF), "application/pdf", path.name)
    assert load_file(PNG) == load_file(bytearray(PNG)) == Image(b64(PNG), "image/png")
    assert load_file(b"GIF89a is a format").text == "GIF89a is a format"
    assert load_file(File(b64(PDF), "text/plain", "a")) == File(b64(PDF), "application/pdf", "a")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_text_is_the_same_however_it_was_saved(encoding, line_end):
    assert load_file(f"é,b{line_end}1,2".encode(encoding)).text == "é,b\n1,2"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("https://files.test/a.pdf?sig=s3cret", "cannot be a URL"),
        ("s3://bucket/a.pdf", "cannot be a URL"),
        ("data:application/pdf;base64,AAAA", "cannot be a URL"),
        (File("https://files.test/a.pdf", "application/pdf"), "cannot be a URL"),
        (b"PK\x03\x04\0\0", "Export a document as PDF"),
        ("é".encode("utf-16"), "as UTF-8"),
        ("café".encode("cp1252"), "as UTF-8"),
        (b"", "is empty"),
        ("no such file.pdf", "No such file"),
        (".", "Is a directory"),
        ("a\0b", "cannot read"),
        ("the text itself " * 500, "contents as bytes"),
        (3, "a path or bytes, not int"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_cannot_be_attached_is_refused_with_the_cause(source, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        load_file(source)
    assert "s3cret" not in str(caught.value) and len(str(caught.value)) < 400


@pytest.mark.parametrize(("start", "limit"), [(PDF, FILE_BYTES), (PNG, IMAGE_BYTES)])
def test_an_oversized_file_is_refused_by_name(start, limit, tmp_path):
    with (path := tmp_path / "large").open("wb") as file:
        file.write(start)
        file.truncate(limit + 1)
    with pytest.raises(ConfigError, match=rf"large.* over the limit of {limit // 2**20} MiB"):
        load_file(path)


def test_one_file_in_place_of_a_list_is_refused():
    with pytest.raises(ConfigError, match=r"files=\[file\]"):
        load_files("a.pdf")


def test_a_prompts_image_gets_the_type_that_it_really_has():
    heic = Image(b64(b"\0\0\0\x18ftypheic"), "image/heic")
    given = [Image(b64(JPEG), "image/png"), Image(b64(JPEG), "image/jpg"), heic]
    assert load_images(given) == (Image.load(JPEG), Image.load(JPEG), heic)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("https://files.test/a.png", "cannot be a URL"),
        (Image("https://files.test/a.png", "image/png"), "cannot be a URL"),
        (Image(f"data:image/png;base64,{b64(PNG)}", "image/png"), "cannot be a URL"),
        (Image(PNG, "image/png"), "must be base64"),
        (Image("not base64!", "image/png"), "must be base64"),
        (Image(b64(b"<html>"), "image/png"), "not a PNG"),
        (Image(b64(PDF), "application/pdf"), "not a PNG"),
    ],
)
def test_a_bad_image_is_refused_at_the_door(source, cause):
    with pytest.raises(ConfigError, match=cause):
        load_images([source])


def test_a_tools_image_is_kept_as_it_was_given():
    image = Image(b64(JPEG), "image/png")
    assert ToolOutput("", images=[image]).images == (image,)
