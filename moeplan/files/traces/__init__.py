"""Reads request traces: the published kinds, and any table or JSON lines whose columns the user names."""

from moeplan.files.traces.reader import describe_trace, read_trace

__all__ = ["describe_trace", "read_trace"]
