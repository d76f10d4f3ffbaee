import pytest

from support.base import bobbin
from support.browser import browser
from support.synthetic import write_shop
from support.terminal import start_terminal_server


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return write_shop(tmp_path_factory.mktemp("shop"))


@pytest.fixture(scope="module")
def chromium():
    with browser() as instance:
        yield instance


@pytest.fixture
def open_page(chromium, tmp_path):
    """Opens a report. The page must run without a script error or a blocked request."""

    def open_report(*arguments, fragment=""):
        bobbin("report", *arguments, "-o", tmp_path / "page.html")
        chromium.open(tmp_path / "page.html", fragment)
        return chromium

    yield open_report
    assert not chromium.read_console_errors()


@pytest.fixture(scope="module")
def run_top():
    """A context manager that runs `bobbin top` with its arguments, and yields its terminal."""
    with start_terminal_server() as server:
        yield server.run_top
