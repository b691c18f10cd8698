import pytest

from intarsia.settings import Settings
from intarsia_media.fetching.fetcher import Fetcher
from tests.media.origin import Origin


@pytest.fixture
def origin():
    with Origin() as server:
        yield server


@pytest.fixture
def other_origin():
    with Origin() as server:
        yield server


@pytest.fixture
async def make_fetcher(origin):
    """Fetchers that may reach `origin`, unless `allow_host` says otherwise."""
    made = []

    def make(**settings):
        made.append(Fetcher(Settings(**{"allow_host": [origin.host], **settings})))
        return made[-1]

    yield make
    for fetcher in made:
        await fetcher.close()


@pytest.fixture
def fetcher(make_fetcher):
    return make_fetcher()


@pytest.fixture(scope="session")
def chat(fp32_stack):
    from tests.media.chat import Chat

    asker = Chat(fp32_stack)
    with asker.client:
        yield asker
