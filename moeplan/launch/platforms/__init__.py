"""How a serving platform changes an engine's processes. Whatever it does not name passes through."""
