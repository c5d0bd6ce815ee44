"""Reports: single HTML pages that work offline. The same input gives the same bytes."""

from moeplan.report.comparison import comparison_report
from moeplan.report.plan import plan_report
from moeplan.report.schedule import schedule_report
from moeplan.report.validation import validation_report
