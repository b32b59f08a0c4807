"""With `n` above 1, SGLang streams whichever choice is ready first. The accumulator of OpenAI's
SDK then raises IndexError, or mixes up the choices."""

from sgl_eagle.patching import InsertAfter, Patch

PATCH = Patch(
    purpose="Start a chat stream's choices in the order of their indexes",
    versions="==1.0.1",
    upstream="not submitted",
    edits=(
        InsertAfter(
            file="srt/entrypoints/openai/serving_chat.py",
            scope="OpenAIServingChat._generate_chat_stream",
            anchor="stream = ...",
            code="""
                from sgl_eagle.runtime.tools.choices import start_in_order

                if request.n > 1:
                    stream = start_in_order(stream)
            """,
        ),
    ),
)
