"""Reads the files in a page's message, or in its answer to a call."""

from collections.abc import Sequence

from rho_fsm.base.text import mend
from rho_fsm.errors import ConfigError
from rho_fsm.formats.attachments import load_file
from rho_fsm.messages import File, Image, ToolOutput
from rho_fsm.runtime.driving.outside_values import valid_output
from rho_fsm.web._body import check_whole
from rho_fsm.web._request import invalid


def attachment(data: str, name: str = "") -> File:
    """Take base64, bare or in a data URL. `loaded` refuses other URLs, so nothing is fetched."""
    head, comma, rest = data.partition(",")
    is_data_url = comma and head.startswith("data:") and head.endswith(";base64")
    return File(mend(rest if is_data_url else data), "", mend(name))


def loaded(text: str, files: Sequence[File | Image]) -> list[File | Image]:
    """Decode the files that came with `text`. A refusal says which of them is at fault."""
    check_whole(text, *(file.data for file in files))
    blocks = []
    for number, file in enumerate(files, 1):
        try:
            blocks.append(load_file(file))
        except ConfigError as error:
            name = f" ({file.name[:200]})" if isinstance(file, File) and file.name else ""
            raise invalid(f"Attachment {number}{name} cannot be read: {error}") from None
    return blocks


def page_output(text: str, files: Sequence[File] = (), is_error: bool = False) -> ToolOutput:
    """The result of a page's tool. Text files join its text, so they are screened with it."""
    blocks = loaded(text, files)
    images = [block for block in blocks if isinstance(block, Image)]
    documents = [block for block in blocks if isinstance(block, File)]
    return valid_output(ToolOutput(text, images=images, files=documents, is_error=is_error))
