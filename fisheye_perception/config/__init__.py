"""Room and building files: their models, loading, editing and JSON Schema."""
