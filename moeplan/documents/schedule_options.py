"""What `schedule` assumes, and which of `optimize`'s options it refuses. It imports nothing, so --help is quick."""

START_MINUTES, CHANGE_COST = 10.0, 0.25  # assumed where they are not given

REFUSED = {
    "demand": "the table gives the demand. Scale it with --peak instead",
    **dict.fromkeys(("gpus", "nodes", "prefill_gpus"), "it finds the GPUs that each window needs. Drop it"),
    **dict.fromkeys(("storage", "study"), "it stores no study. Drop it"),
}


def refusal(name: str) -> str:
    return f"schedule takes no --{name.replace('_', '-')}: {REFUSED[name]}."
