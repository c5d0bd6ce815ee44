"""Reads request traces: the published kinds, and any table or JSON lines whose columns the user names."""
