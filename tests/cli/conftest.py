from report.conftest import recorded, report, save, traffic

__all__ = ["recorded", "report", "save", "traffic"]
