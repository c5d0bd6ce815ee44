"""vLLM's parser and validators, in any release from 0.31 on."""

import sys
from typing import Any

from engine_check.inside import vllm_imports  # noqa: F401

# isort: split
import vllm.model_executor.models.deepseek_v2  # noqa: F401  # once, rather than in each fork
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli import serve
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from engine_check.inside.machine import always
from engine_check.inside.stages import stage
from engine_check.messages import Answer, Question

PARSER = serve.make_arg_parser(FlexibleArgumentParser())
dp_supervisor = sys.modules[serve.run_dp_supervisor.__module__]
SERVERS = ("run_server", "run_headless", "run_multi_api_server", "run_dp_supervisor")


def start(question: Question, answer: Answer) -> Any:
    """The engine's configuration. `vllm serve` runs with nothing in place of the servers that it ends by starting."""
    with stage(answer, "arguments"):
        arguments = PARSER.parse_args(question.arguments)
        serve.validate_parsed_serve_args(arguments)
        vars(serve).update(dict.fromkeys(SERVERS, always(None)))
        serve.ServeSubcommand.cmd(arguments)
        if arguments.data_parallel_multi_port_external_lb:  # the first of the servers that its supervisor starts
            arguments = dp_supervisor._build_vllm_dp_server_args(arguments, 0)
        engine = AsyncEngineArgs.from_cli_args(arguments)
        config = engine.create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER, headless=arguments.headless)
        answer.gpus = config.parallel_config.world_size_across_dp
    return config
