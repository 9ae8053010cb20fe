import pytest

from tests.web.site import AgUiPage, UseChatPage


@pytest.fixture(params=[AgUiPage(), UseChatPage()], ids=["ag_ui", "vercel"])
def client(request):
    pytest.importorskip("starlette")
    return request.param
