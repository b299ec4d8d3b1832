"""`kvferry eval`, which scores a served model."""
