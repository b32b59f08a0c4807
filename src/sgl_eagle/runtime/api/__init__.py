"""What the HTTP routes do differently from SGLang's."""
