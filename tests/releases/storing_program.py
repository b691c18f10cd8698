"""`storing_program.py REDIS_URL MODEL CALLS` makes client calls, given as JSON, and prints their results."""

import json
import sys

from intarsia import Client

url, model, calls = sys.argv[1:]


def finish(**request):
    job = client.submit(**request)
    deltas = [[delta.event, delta.text, delta.token_ids] for delta in client.stream(job)]
    return {"id": job, "deltas": deltas, "prompt_tokens": client.wait(job).usage.prompt_tokens}


def cancel(**request):
    job = client.submit(**request)
    client.cancel(job)
    return job


def embed(images):
    return [[piece.key, piece.tensor.tolist()] for piece in client.embed(images, tensors=True)[0]]


with Client(url, model=model) as client:
    actions = {"submit": client.submit, "finish": finish, "cancel": cancel, "embed": embed}
    print(json.dumps({name: actions[action](**given) for name, (action, given) in json.loads(calls).items()}))
