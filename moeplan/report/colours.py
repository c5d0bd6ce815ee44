"""The charts' colours."""

INK, GREY, GRID = "#1c2430", "#9aa4b2", "#e9ecf1"
BLUE, ORANGE, GREEN, PURPLE = "#2f6fbd", "#e08a2e", "#2a9d7c", "#8561c5"
SERIES = (BLUE, ORANGE, GREEN, PURPLE, "#d1495b", "#3aa6c4", "#8c6d46", "#d277b5", "#7d8f2b", "#5d6877")


def colours(count: int) -> list[str]:
    return [SERIES[index % len(SERIES)] for index in range(count)]


def translucent(colour: str, opacity: float) -> str:
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{opacity})"
