import pytest

from benchmarks.scaling.__main__ import PAGE, fill_in, measure
from benchmarks.scaling.tables import fleet_table
from benchmarks.scaling.traffic import Cost
from benchmarks.scaling.upkeep import Upkeep


def test_the_projection_is_the_stated_arithmetic():
    job, free = Cost(0, redis_seconds=1e-4, gateway_seconds=1e-3, redis_bytes=1000), Cost(0, 0, 0, 0)
    table = fleet_table(job, job, free, Upkeep(0, 0, 0, listed_member=2e-6, embedding_megabyte=1e-3))
    assert "| **Gateway cores** | 0.1 | 1 | 10 |" in table
    assert "| … for listing the fleet | 0.00025 | 0.025 | 2.5 |" in table
    assert "| Queue Redis GB, for an hour of results | 0.36 | 3.6 | 36 |" in table
    assert "Cache Redis cores, 14; Cache links, 44; Gateway cores, 100; Queue Redis cores, 460" in table


@pytest.mark.slow
async def test_a_short_run_fills_in_the_page(tiny_model):
    tables = await measure(str(tiny_model), seconds=0.2)
    page = fill_in(PAGE.read_text(), tables)
    assert all(table in page for table in tables.values()) and fill_in(page, tables) == page
    assert "| `low` | 1 |" in tables["images"]
