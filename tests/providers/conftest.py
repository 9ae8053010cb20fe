from tests.support.llama import gguf_file, llama

__all__ = ["gguf_file", "llama"]
