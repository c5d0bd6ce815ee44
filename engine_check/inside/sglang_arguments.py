"""SGLang's parser and validators, in any release from 0.5.10 on."""

from typing import Any

from engine_check.inside import sglang_imports  # noqa: F401

# isort: split
from sglang.srt.server_args import prepare_server_args

from engine_check.inside.stages import stage
from engine_check.messages import Answer, Question

SHOWN = ("attention_backend", "page_size", "kv_cache_dtype", "moe_a2a_backend", "moe_runner_backend")


def start(question: Question, answer: Answer) -> tuple[Any, dict[str, Any]]:
    """The server's arguments, and their values with the defaults filled in."""
    with stage(answer, "arguments"):
        arguments = prepare_server_args([*question.arguments, "--log-level", "error"])
        if hasattr(arguments, "resolve_once"):  # older releases resolve as they parse
            arguments.resolve_once()
        arguments.check_server_args()
        settings = arguments.resolved_dict() if hasattr(arguments, "resolved_dict") else vars(arguments)
        answer.gpus = settings["tp_size"] * settings["pp_size"]
        answer.chosen |= {name: settings[name] for name in SHOWN}
        answer.pairing = {name: settings[name] for name in ("page_size", "kv_cache_dtype")}
    return arguments, settings
