"""Text in, text out: OpenAI's API over ONNX models. It needs the wheel's `text` extra.

app = smalti.text.create_app(["owner/model"])  # For any ASGI server
"""

try:
    from smalti.text._models.options import ModelOptions
    from smalti.text._server.app import create_app
    from smalti.text._server.settings import ServerOptions
except ModuleNotFoundError as error:
    error.add_note("smalti.text needs the wheel's text extra: pip install 'smalti[text]'")
    raise

__all__ = ["ModelOptions", "ServerOptions", "create_app"]
