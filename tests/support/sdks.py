"""The official clients for a live server, with no proxy and no retries."""

import anthropic
import openai


def sdk_clients(server):
    options = {"api_key": "none", "max_retries": 0}
    theirs = (
        openai.DefaultHttpxClient(trust_env=False),
        anthropic.DefaultHttpxClient(trust_env=False),
    )
    return (
        openai.OpenAI(base_url=f"{server.url}/v1", http_client=theirs[0], **options),
        anthropic.Anthropic(base_url=server.url, http_client=theirs[1], **options),
    )
