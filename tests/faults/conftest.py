from tests.checkpoints.conftest import hub

__all__ = ["hub"]
