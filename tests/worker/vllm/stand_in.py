"""A server that speaks vLLM 0.32's protocol, for a toy decoder over a real embedding table."""

import asyncio
import json
from base64 import b64decode
from collections import Counter
from contextlib import suppress
from io import BytesIO

import msgpack
import numpy as np
import torch
from aiohttp import web
from llguidance import LLMatcher, grammar_from

from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_stack.processes import free_port
from intarsia_worker.text.grammar import grammar_tokenizer

_STATE = 16


class ToyDecoder:
    """Its logits depend on every row of the input, and on each row's positions."""

    def __init__(self, family):
        self.table = dict(family.decoder_weights())["embed_tokens.weight"].astype(np.float32)
        self.tokenizer, self._width = load_tokenizer(family), family.decoder.embedding_width
        random, size = np.random.default_rng(0), len(self.table)
        self._turns = random.uniform(0, 3, (3, _STATE))
        self._head = random.standard_normal((_STATE, size)) * 4 / _STATE**0.5
        self._head[:, [not self.tokenizer.token_bytes(token_id) for token_id in range(size)]] = 0

    def rows(self, token_ids):
        return np.pad(self.table[token_ids], ((0, 0), (0, self._width - self.table.shape[1])))

    def after(self, rows, positions):
        """The function from an answer so far to the next logits."""
        prompt_state = self._state(rows, positions)

        def logits(answer):
            state = prompt_state + self._state(
                self.rows(answer), positions.max() + 1 + np.arange(len(answer))
            )
            return (np.sin(5 * state) @ self._head).astype(np.float32)

        return logits

    def _state(self, rows, positions):
        folded = rows.reshape(len(rows), self._width // _STATE, _STATE).sum(1)
        return (folded * np.cos(np.broadcast_to(positions, (3, len(rows))).T @ self._turns)).sum(0)


class StandIn:
    def __init__(self, family, name):
        self.port, self.decoder = free_port(), ToyDecoder(family)
        self.url = f"http://127.0.0.1:{self.port}"
        self.name, self.max_model_len, self.api_key = name, 1024, None
        self.flags = {"--enable-prompt-embeds", "--enable-scale-out"}
        self.follows_grammars = self.has_tower = True
        self.tokens_left = 10**9  # then its streams stand still
        self.fault = None  # a reply for each request in place of the answer
        self.requests, self.num_open = [], 0

    async def start(self):
        app = web.Application(client_max_size=2**30)
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/completions", self._completions)
        app.router.add_post("/inference/v1/generate", self._generate)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()

    async def kill(self):
        await self._runner.cleanup()

    async def _health(self, request):
        return web.Response()

    async def _models(self, request):
        if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        card = {"id": self.name, "root": "/weights", "max_model_len": self.max_model_len}
        return web.json_response({"object": "list", "data": [card]})

    async def _completions(self, request):
        body = await request.json()
        if "prompt" in body:
            rows = self.decoder.rows(body["prompt"])
        elif "--enable-prompt-embeds" in self.flags:
            rows = torch.load(BytesIO(b64decode(body["prompt_embeds"])), weights_only=True).numpy()
        else:
            return refusal(400, "You must set `--enable-prompt-embeds` to input `prompt_embeds`.")

        def scores(token_id, ranked, logprobs):
            top = {f"token_id:{i}": logprobs[i] for i in [token_id, *ranked[: body["logprobs"]]]}
            return {"token_logprobs": [logprobs[token_id]], "top_logprobs": [top]}

        return await self._stream(request, body, body.get("prompt", []), rows, np.arange(len(rows)), scores)

    async def _generate(self, request):
        if "--enable-scale-out" not in self.flags:
            return refusal(
                403, "Scale-out endpoints are disabled. Restart vllm serve with --enable-scale-out"
            )
        body = await request.json()
        if "content_parts" in body:
            return refusal(
                400, "cannot identify image file" if self.has_tower else "At most 0 image(s) may be"
            )
        rows, parameters = self.decoder.rows(body["token_ids"]), body["sampling_params"]
        positions, features = np.tile(np.arange(len(rows)), (3, 1)), body.get("features")
        for index, place in enumerate(features["mm_placeholders"]["image"] if features else ()):
            item = msgpack.unpackb(b64decode(features["kwargs_data"]["image"][index]))
            embedding, grid = (unpacked(*item[name]["data"]) for name in ("image_embeds", "image_grid_thw"))
            begin, end, cells = place["offset"], place["offset"] + place["length"], grid[1:] // 2
            rows[begin:end] = embedding
            positions[:, begin:end] = positions[0, begin] + np.indices((1, *cells)).reshape(3, -1)
            positions[:, end:] -= len(embedding) - cells.max()

        def scores(token_id, ranked, logprobs):
            listed = list(dict.fromkeys([token_id, *ranked]))[: parameters["logprobs"]]
            top = [{"token_id": i, "logprob": logprobs[i]} for i in listed]
            return {"content": [{**top[0], "top_logprobs": top}]}

        return await self._stream(request, parameters, body["token_ids"], rows, positions, scores)

    async def _stream(self, request, parameters, prompt_ids, rows, positions, scores):
        self.requests.append(parameters)
        if self.fault:
            return self.fault()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        self.num_open += 1
        try:
            for token_id, logprobs, finish_reason in self._tokens(parameters, prompt_ids, rows, positions):
                while self.tokens_left <= 0:
                    await asyncio.sleep(0.01)
                self.tokens_left -= 1
                choice = {"token_ids": [token_id], "finish_reason": finish_reason, "logprobs": None}
                if parameters.get("logprobs") is not None:
                    choice["logprobs"] = scores(token_id, np.argsort(-logprobs).tolist(), logprobs.tolist())
                await response.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
                await asyncio.sleep(0)
            usage = {"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": 2}}}
            with suppress(ConnectionError):
                await response.write(f"data: {json.dumps(usage)}\n\ndata: [DONE]\n\n".encode())
        except ConnectionError:
            pass
        finally:
            self.num_open -= 1
        return response

    def _tokens(self, parameters, prompt_ids, rows, positions):
        """In vLLM's order: the grammar, then logprobs, then the rest. Of the cut-offs it has none."""
        get, answer, matcher = parameters.get, [], None
        if get("structured_outputs") and self.follows_grammars:
            source = grammar_from("grammar", get("structured_outputs")["grammar"])
            matcher = LLMatcher(grammar_tokenizer(self.decoder.tokenizer), source, log_level=0)
        random, next_logits = np.random.default_rng(get("seed")), self.decoder.after(rows, positions)
        while True:
            logits = next_logits(answer)
            if matcher:
                mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
                logits[mask[: len(logits)] == 0] = -1e9
                if "%json" in source:  # of several end tokens, vLLM's grammars know one
                    logits[sorted(get("stop_token_ids"))[:-1]] = -1e9
            logprobs = logits - np.logaddexp.reduce(logits)
            logits[get("allowed_token_ids") or []] += 1e6
            for name, bias in (get("logit_bias") or {}).items():
                logits[int(name)] += bias
            seen, penalty = list({*prompt_ids, *answer}), get("repetition_penalty")
            logits[seen] *= np.where(logits[seen] < 0, penalty, 1 / penalty)
            for token_id, count in Counter(answer).items():
                logits[token_id] -= get("presence_penalty", 0) + count * get("frequency_penalty", 0)
            answer.append(int((logits + get("temperature") * random.gumbel(size=len(logits))).argmax()))
            if matcher:
                matcher.consume_token(answer[-1])
            is_stop, is_full = answer[-1] in get("stop_token_ids", ()), len(answer) == get("max_tokens")
            yield answer[-1], logprobs, "stop" if is_stop else "length" if is_full else None
            if is_stop or is_full:
                return


def unpacked(dtype, shape, extension):
    return np.frombuffer(extension.data, dtype).reshape(shape)


def refusal(status, message):
    return web.json_response({"error": {"message": message, "code": status}}, status=status)
