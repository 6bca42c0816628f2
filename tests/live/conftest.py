from report.conftest import report, save

__all__ = ["report", "save"]
