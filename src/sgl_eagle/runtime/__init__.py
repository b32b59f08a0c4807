"""All that runs inside SGLang's processes. Only the patched tree imports it."""
