"""One page, or one picture, that shows what some runs did."""

from paceline.reporting.report.writing import write_report

__all__ = ["write_report"]
