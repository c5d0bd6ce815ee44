"""Each engine's flags, as processes. Nothing here knows how a process is started."""
