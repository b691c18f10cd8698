"""The routes of Ollama's API that we serve."""

from intarsia_gateway.http.route_table import RouteTable
from intarsia_gateway.ollama import answer_routes, embedding_routes, model_routes, system_one
from intarsia_gateway.ollama.errors import error_body

PREFIX = "/api/"

TABLE = RouteTable(
    [
        ("POST", "/api/chat", answer_routes.chat),
        ("POST", "/api/generate", answer_routes.generate),
        ("POST", "/v1/systemone", system_one.score_questions),
        ("POST", "/api/embed", embedding_routes.embed_texts),
        ("POST", "/api/embeddings", embedding_routes.embed_prompt),
        ("GET", "/api/tags", model_routes.list_models),
        ("POST", "/api/show", model_routes.show_model),
        ("GET", "/api/ps", model_routes.list_loaded_models),
        ("GET", "/api/version", model_routes.report_version),
    ],
    error_body,
)


def hint_for(unknown_path: str) -> str:
    """What to add to a 404."""
    if unknown_path.removeprefix(PREFIX) in ("pull", "push", "create", "copy", "delete"):
        return "; /api/tags lists the models, and `intarsia serve --model NAME` chooses them"
    return ""
