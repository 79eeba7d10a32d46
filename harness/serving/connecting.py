"""Find out which kind of server is at a URL, and which of its models is meant."""

from harness.errors import UsageError, first_few
from harness.serving.endpoint import Endpoint
from harness.serving.llama_cpp import LlamaServer
from harness.serving.model import NotGiven
from harness.serving.openai import OpenAIServer
from harness.serving.vllm import VllmServer

_BY_OWNER = {"llamacpp": LlamaServer, "vllm": VllmServer}


def connect(endpoint: Endpoint, model: str | None) -> OpenAIServer:
    try:
        with OpenAIServer(endpoint, "").answer("/v1/models") as answer:
            owners = {str(one["id"]): str(one.get("owned_by")) for one in answer["data"]}
    except NotGiven as error:
        if model is None:
            raise UsageError(f"{endpoint.url} lists no models, so give --model: {error}") from None
        return OpenAIServer(endpoint, model)
    if model is None and len(owners) == 1:
        (model,) = owners
    if model not in owners:
        names = first_few([endpoint.without_secrets(name) for name in owners], 10) or "none"
        raise UsageError(f"--model must name one of the models at {endpoint.url}: {names}")
    return _BY_OWNER.get(owners[model], OpenAIServer)(endpoint, model)
