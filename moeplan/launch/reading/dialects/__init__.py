"""What each engine's flags mean, with its defaults and what they imply; and which flags give other settings."""

from moeplan.launch.reading.dialects.dialect import Dialect
from moeplan.launch.reading.dialects.sglang import Sglang
from moeplan.launch.reading.dialects.trtllm import Trtllm
from moeplan.launch.reading.dialects.vllm import Vllm

DIALECTS: dict[str, type[Dialect]] = {"sglang": Sglang, "vllm": Vllm, "trtllm": Trtllm}
