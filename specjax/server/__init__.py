"""The HTTP server. Nothing outside this package imports FastAPI or uvicorn."""
