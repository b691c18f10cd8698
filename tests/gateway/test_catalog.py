from intarsia.settings import load_settings
from intarsia.telemetry.metrics import Metrics
from intarsia.transport.connections import queue_redis
from intarsia.transport.fleet import Announcer
from intarsia_gateway.catalog import Catalog


async def test_any_name_gets_the_only_model_and_another_checkpoints_is_warned_of_once(redis_url, caplog):
    settings = load_settings(redis_url=redis_url, alias=["llava:13b=org/Mine-2B"])
    quiet = ["", "gpt-4o", "gpt-4o-mini", "default:latest", "mine-2b", "org/Mine-2B:latest", "llava:13b"]
    loud = ["Qwen/Qwen2.5-VL", "llava:7b", "qwen3-vl-8b-instruct", "SmolVLM-500M"]
    async with queue_redis(settings) as redis, Announcer(redis, "worker", "org/Mine-2B", {}, Metrics()):
        catalog = Catalog(redis, settings)
        assert {await catalog.resolve(name) for name in quiet + loud * 2} == {"org/Mine-2B"}
        assert list(await catalog.listing()) == ["org/Mine-2B", "llava:13b"]
    assert [record.args[0] for record in caplog.records if record.levelname == "WARNING"] == loud
