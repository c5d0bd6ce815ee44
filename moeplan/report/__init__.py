"""Reports: single HTML pages that work offline. The same input gives the same bytes."""

from moeplan.report.comparison import comparison_report
from moeplan.report.plan import plan_report
from moeplan.report.validation import validation_report

__all__ = ["comparison_report", "plan_report", "validation_report"]
