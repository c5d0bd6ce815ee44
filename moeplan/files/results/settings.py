"""What a result records about the server and the prompts: SGLang's `server_info`, and the keys of vLLM's sweeps."""

from typing import Any, NamedTuple

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from moeplan.files.results.records import Record


class Recorded(NamedTuple):
    models: tuple[str, ...] = ()  # names or paths of the checkpoint
    layout: dict[str, Any] = {}  # by a point's columns; a result may contradict no option in these
    usual: dict[str, Any] = {}  # the engine's defaults for what it leaves out, which an option overrides
    replicas: int = 1  # instances behind the endpoint
    cache_hit: float | None = None  # the hit rate that the prompts were made for


class _Drafts(Record):
    num_speculative_tokens: NonNegativeInt = 0


class _Vllm(Record):
    tensor_parallel_size: PositiveInt | None = None
    data_parallel_size: PositiveInt | None = None
    pipeline_parallel_size: PositiveInt = 1
    enable_expert_parallel: bool | None = None
    kv_cache_dtype: str = ""
    speculative_config: _Drafts | str | None = None

    def recorded(self) -> Recorded:
        drafts = self.speculative_config
        if isinstance(drafts, str):
            drafts = _Drafts.model_validate_json(drafts)
        layout = _kv_dtype(self.kv_cache_dtype)
        if drafts:
            layout["draft_tokens"] = drafts.num_speculative_tokens
        if not (self.tensor_parallel_size or self.data_parallel_size):
            return Recorded(layout=layout)
        tp = self.tensor_parallel_size or 1
        pp = self.pipeline_parallel_size
        stage_gpus = tp * (self.data_parallel_size or 1)
        layout |= {"gpus": stage_gpus * pp, "attention_tp": tp, "pp": pp}
        if self.enable_expert_parallel is None:
            return Recorded(layout=layout, usual={"ep": 1})
        return Recorded(layout=layout | {"ep": stage_gpus if self.enable_expert_parallel else 1})


class _Sglang(Record):
    tp_size: PositiveInt
    dp_size: PositiveInt = 1
    attn_dp_size: PositiveInt | None = None  # from 0.5.23 on; dp_size then counts only whole replicas
    attn_cp_size: PositiveInt | None = None
    pp_size: PositiveInt = 1
    ep_size: PositiveInt | None = None
    enable_dp_attention: bool = False
    enable_two_batch_overlap: bool | None = None
    ep_num_redundant_experts: NonNegativeInt | None = None
    kv_cache_dtype: str = ""
    speculative_algorithm: str = ""
    speculative_num_steps: NonNegativeInt | None = None
    disaggregation_mode: str = ""
    disable_radix_cache: bool = False

    def recorded(self) -> Recorded:
        ranks = self.dp_size if self.enable_dp_attention else 1
        rank_gpus = self.tp_size // max(ranks, self.attn_dp_size or 1)
        overlap = self.enable_two_batch_overlap
        layout = {
            "gpus": self.tp_size * self.pp_size,
            "attention_tp": max(rank_gpus // (self.attn_cp_size or 1), 1),
            "pp": self.pp_size,
            "ep": self.ep_size,
            "microbatches": None if overlap is None else 1 + overlap,
            "redundant_experts": self.ep_num_redundant_experts,
            "draft_tokens": self.speculative_num_steps if self.speculative_algorithm else 0,
            "phase": {"null": "aggregated"}.get(self.disaggregation_mode, self.disaggregation_mode) or None,
        }
        layout = {name: value for name, value in layout.items() if value is not None} | _kv_dtype(self.kv_cache_dtype)
        hit = 0.0 if self.disable_radix_cache else None
        return Recorded(layout=layout, usual={"ep": 1}, replicas=self.dp_size // ranks, cache_hit=hit)


class _Prompts(Record):
    dataset_name: str = ""
    gsp_prompts_per_group: PositiveInt | None = None
    gsp_system_prompt_len: NonNegativeFloat = 0
    gsp_question_len: NonNegativeFloat = 1

    @property
    def cache_hit(self) -> float | None:
        """The hit rate that the dataset was made for. The first prompt of each group finds nothing cached."""
        if self.dataset_name == "generated-shared-prefix" and self.gsp_prompts_per_group:
            shared = self.gsp_system_prompt_len / (self.gsp_system_prompt_len + max(self.gsp_question_len, 1))
            return shared * (1 - 1 / self.gsp_prompts_per_group)
        return 0.0 if self.dataset_name.startswith("random") else None


def recorded(run: dict[str, Any], place: str) -> Recorded:
    """The settings that a run records. A router's `server_info` has no single layout, and says nothing here."""
    server = run["server_info"] if isinstance(run.get("server_info"), dict) else {}
    if isinstance(server.get("server_args"), dict):
        server = server | server["server_args"]
    found = (_Sglang.parse(server, place) if "tp_size" in server else _Vllm.parse(run, place)).recorded()
    names = server.get("model_path"), run.get("model_id"), run.get("tokenizer_id"), run.get("model")
    hit = _Prompts.parse(run, place).cache_hit if found.cache_hit is None else found.cache_hit
    return found._replace(models=tuple(name for name in names if isinstance(name, str)), cache_hit=hit)


def _kv_dtype(name: str) -> dict[str, Any]:
    """A point's `kv_dtype` for an engine's name of it. `auto` gives none, since it is whatever the checkpoint has."""
    dtype = {"fp8": "fp8", "fp4": "fp4", "bf1": "bf16", "bfl": "bf16"}.get(name.lower()[:3])
    return {"kv_dtype": dtype} if dtype else {}
