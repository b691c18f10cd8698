"""Servers answer the same prompts in turns, over HTTP.

python -m benchmarks.drafting intarsia llama.cpp llama.cpp-drafting
"""

import argparse
import asyncio
import json
import sys
import tempfile
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import aiohttp

from benchmarks.drafting.prompts import HELD_OUT, TUNING
from benchmarks.serving.client import chat_body
from benchmarks.serving.config import load_specs
from benchmarks.serving.server import Server
from intarsia.cores import allowed_cores

WARM_UP_TOKENS = 16  # a sibling is loaded meanwhile


def body(options, prompt, seed, tokens):
    fields = json.loads(chat_body(options.model, prompt, None, tokens, (), options.temperature))
    return json.dumps(fields | {"seed": seed}).encode()


async def one_round(server, options, prompts, first_seed):
    """Tokens a second from the first token to the last, and the answers."""
    if len(prompts) > 1:  # so that no stream waits for another's prompt
        await asyncio.gather(*(server.send(body(options, prompt, 0, 1)) for prompt in set(prompts)))
    bodies = (body(options, prompt, seed, options.tokens) for seed, prompt in enumerate(prompts, first_seed))
    answers = await asyncio.gather(*map(server.send, bodies))
    seconds = max(each.ended_at for each in answers) - min(each.content_times[0] for each in answers)
    return sum(each.completion_tokens - 1 for each in answers) / seconds, answers


async def compare(servers, options):
    prompts = TUNING if options.tuning else [prompt for kind in HELD_OUT.values() for prompt in kind]
    await asyncio.gather(*(server.start() for server in servers))
    for server in servers:
        await server.send(body(options, "Tell me about your day.", 0, WARM_UP_TOKENS))
    rates, waits, texts = ({server: [] for server in servers} for _ in range(3))
    for number in range(options.rounds or len(prompts)):
        asked = list(islice(cycle(prompts), number, number + options.streams))
        for server in servers[:: (-1) ** number]:
            rate, answers = await one_round(server, options, asked, number * options.streams)
            rates[server].append(rate)
            waits[server].append(answers[0].first_token_s)
            texts[server].append([answer.text for answer in answers])
        print(*(f"{rates[server][-1]:6.1f}" for server in servers), repr(asked[0][:50]), flush=True)
    first = servers[0]
    print(
        "| Server | Tokens/s | The first's ratio to it | First token, s | Same answers |\n" + "|---" * 5 + "|"
    )
    for server in servers:
        ratios = [ours / theirs for ours, theirs in zip(rates[first], rates[server], strict=True)]
        same = sum(ours == theirs for ours, theirs in zip(texts[first], texts[server], strict=True))
        print(
            f"| {server.spec.name} | {median(rates[server]):.1f} "
            f"| {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
            f"| {median(waits[server]):.2f} | {same} of {len(ratios)} |"
        )


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="+", help="Names in --config.")
    parser.add_argument("--config", type=Path, default=Path(__file__).with_name("servers.toml"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--tokens", type=int, default=80)
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--rounds", type=int, help="Default: one for each prompt.")
    parser.add_argument("--tuning", action="store_true", help="Use the prompts that are not held out.")
    options = parser.parse_args()
    specs, logs = load_specs(options.config), Path(tempfile.mkdtemp(prefix="intarsia-drafting-"))
    print(f"The servers' logs are in {logs}")
    variables = {
        "BIN": str(Path(sys.executable).parent),
        "MODEL": options.model,
        "CORES": str(allowed_cores()),
    }
    # A server may close a connection that idles through the turns of the others.
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        with ExitStack() as stack:
            servers = []
            for name in options.servers:
                data = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                servers.append(Server(specs[name], session, variables, (), data, logs / f"{name}.log"))
                stack.callback(servers[-1].stop)
            await compare(servers, options)


if __name__ == "__main__":
    asyncio.run(main())
