"""What `moescope check` holds a model, an operator, an export and a corpus to. The trainer never imports these."""
