"""The routes of OpenAI's API that we serve."""

from intarsia.wire.openai.errors import error_body
from intarsia_gateway.http.route_table import RouteTable
from intarsia_gateway.openai import (
    chat_routes,
    decisions,
    embedding_routes,
    file_routes,
    model_routes,
    rerank_routes,
    text_completions,
)
from intarsia_gateway.openai.responses import routes as response_routes

TABLE = RouteTable(
    [
        ("POST", "/v1/chat/completions", chat_routes.complete_chat),
        ("POST", "/v1/completions", text_completions.complete_text),
        ("POST", "/v1/decisions", decisions.create_decision),
        ("POST", "/v1/embeddings", embedding_routes.create_embeddings),
        ("POST", "/v1/rerank", rerank_routes.rank_documents),
        ("POST", "/v1/responses", response_routes.create_response),
        ("POST", "/v1/responses/input_tokens", response_routes.count_input_tokens),
        ("GET", "/v1/responses/{id}/input_items", response_routes.list_input_items),
        ("GET", "/v1/responses/{id}", response_routes.get_response),
        ("DELETE", "/v1/responses/{id}", response_routes.delete_response),
        ("POST", "/v1/responses/{id}/cancel", response_routes.cancel_response),
        ("GET", "/v1/models", model_routes.list_models),
        ("GET", "/v1/models/{name:path}", model_routes.get_model),
        ("POST", "/v1/files", file_routes.upload_file),
        ("GET", "/v1/files", file_routes.list_files),
        ("GET", "/v1/files/{id}", file_routes.get_file),
        ("DELETE", "/v1/files/{id}", file_routes.delete_file),
        ("GET", "/v1/files/{id}/content", file_routes.download_file),
        ("POST", "/v1/batches", file_routes.create_batch),
        ("GET", "/v1/batches", file_routes.list_batches),
        ("GET", "/v1/batches/{id}", file_routes.get_batch),
        ("POST", "/v1/batches/{id}/cancel", file_routes.cancel_batch),
    ],
    error_body,
)


def hint_for(unknown_path: str) -> str:
    """What to add to a 404, for a client that is probably set up wrongly."""
    return "" if unknown_path.startswith("/v1/") else "; a client's base URL ends in /v1"
