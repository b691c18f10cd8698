from intarsia_worker.runners.native.runner import NativeRunner

__all__ = ["NativeRunner"]
