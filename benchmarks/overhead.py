"""What serving adds to the bare engine's decode time, and what speculation gains.

    python -m benchmarks.overhead [--model ID] [--rounds N] [--streams N ...]

The same prompts run in turn on an engine in this process and on a whole stack over HTTP. Times run from
the first request to the last token. The HTTP client shares the cores, so its own work counts as overhead.
"""

import argparse
import asyncio
import statistics
import time

import aiohttp

from benchmarks.default_stack import MODEL, default_stack
from benchmarks.serving.client import chat, chat_body
from benchmarks.serving.inputs import writing_prompt
from intarsia.settings import load_settings
from intarsia.telemetry.metrics import Metrics
from intarsia.v1.jobs_pb2 import Chat, Message, Part, Sampling
from intarsia_runtime.models import load_family
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_worker.engine.generation import Generation
from intarsia_worker.engine.prompt import Prompt
from intarsia_worker.engine.stepper import Stepper
from intarsia_worker.runners import open_runner
from intarsia_worker.text.renderer import PromptRenderer

TOKENS = 100
ITEMS = ("oak chair", "steel lamp", "wool rug", "glass vase", "pine shelf", "linen sheet", "clay bowl")


class BareEngine:
    def __init__(self, model):
        self.family = load_family(load_settings(model=model))
        self.tokenizer = load_tokenizer(self.family)
        self.renderer = PromptRenderer(self.family, self.tokenizer)
        self.runner = open_runner(self.family, load_settings(model=model))

    def seconds(self, prompts, speculative_tokens):
        """On a new engine, whose prefix cache is empty."""
        settings = load_settings(speculative_tokens=speculative_tokens)
        engine = Stepper(self.runner, self.family.decoder, settings, Metrics())
        sampling = Sampling(max_tokens=TOKENS, logit_bias=dict.fromkeys(self.family.stop_token_ids, -100))
        started = time.perf_counter()
        for text in prompts:
            ids, _ = self.renderer.render(Chat(messages=[Message(role="user", parts=[Part(text=text)])]))
            prompt = Prompt(ids, [], self.family.rotary(len(ids), []))
            engine.add(Generation(prompt, sampling, self.tokenizer, max_total_tokens=engine.max_model_len))
        while engine.step() is not None:
            pass
        return time.perf_counter() - started


def copying_prompt(number):
    lines = (f"{ITEMS[(number + i) % len(ITEMS)]}: {17 * (number + i) % 90 + 10} euros" for i in range(14))
    return "Here is a price list:\n" + "\n".join(lines) + "\nRepeat the price list exactly."


async def served_seconds(stack, prompts, barred):
    async with aiohttp.ClientSession() as session:
        bodies = [chat_body(stack.model, text, None, TOKENS, barred) for text in prompts]
        started = time.perf_counter()
        answers = await asyncio.gather(*(chat(session, stack.base_url, body) for body in bodies))
    assert all(answer.completion_tokens == TOKENS for answer in answers)
    return max(answer.ended_at for answer in answers) - started


def spread(values, form):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32], help="1 also times speculation")
    options = parser.parse_args()
    bare = BareEngine(options.model)
    barred = sorted(bare.family.stop_token_ids)

    print("| Streams | Bare engine, s | Through HTTP, s | Added |\n|---|---|---|---|")
    with default_stack(options.model, gateways=1, speculative_tokens=0) as stack:
        for streams in options.streams:
            pairs = []
            for turn in range(options.rounds + 1):
                # The number keeps the stack's prefix cache from helping it.
                prompts = [f"{turn}. {writing_prompt(index)}" for index in range(streams)]
                pairs.append((bare.seconds(prompts, 0), asyncio.run(served_seconds(stack, prompts, barred))))
            alone, served = zip(*pairs[1:], strict=True)
            added = [b / a - 1 for a, b in pairs[1:]]
            print(
                f"| {streams} | {spread(alone, '.2f')} | {spread(served, '.2f')} | {spread(added, '.1%')} |"
            )

    if 1 not in options.streams:
        return
    print("\n| One stream, bare engine | Tokens/s without speculation | With it | Gain |\n|---|---|---|---|")
    drafts = load_settings().speculative_tokens
    for name, prompt_of in (("Free writing", writing_prompt), ("Copying a list", copying_prompt)):
        rates = [
            [TOKENS / bare.seconds([prompt_of(i)], n) for n in (0, drafts)] for i in range(options.rounds)
        ]
        without, with_it = zip(*rates, strict=True)
        gains = [b / a for a, b in rates]
        print(f"| {name} | {spread(without, '.0f')} | {spread(with_it, '.0f')} | {spread(gains, '.2f')} |")


if __name__ == "__main__":
    main()
