"""Where SGLang's HTTP routes would mislead an agent or an evaluation harness."""
