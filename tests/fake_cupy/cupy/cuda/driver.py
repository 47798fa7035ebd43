"""The stand-in's versions of CuPy's driver and runtime error types."""


class CUDADriverError(RuntimeError):
    pass


class CUDARuntimeError(RuntimeError):
    def __init__(self, status, message=""):
        super().__init__(message or f"error {status}")
        self.status = status
