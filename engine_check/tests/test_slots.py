"""An exported placement, through SGLang's loader of placements, its loader of weights and its router."""

import json
from dataclasses import replace

import numpy as np
import pytest

import moeplan
from engine_check.cases import DEFAULTS, Case
from engine_check.checking import ask
from engine_check.exports import Variant

GPUS = 4
REDUNDANT = 8


def test_each_slot_holds_the_expert_that_the_router_sends_to_it(checker, tmp_path):
    pins = {"gpus": GPUS, "ep": GPUS, "attention_tp": 1, "redundant_experts": REDUNDANT}
    options = {"model": "qwen3-30b-a3b", "gpu": "h200", "gpus": GPUS}
    options["pin"] = [f"aggregated.{name}={value}" for name, value in pins.items()]
    plan = moeplan.optimize(Case("placed", DEFAULTS | options, recorded=True).problem(tmp_path))
    (node,) = checker.plan("placed", plan).nodes
    system = node.service.system
    planned = np.array(plan.placement(plan.pools[0]).slots)
    assert planned.shape == (48, 128 + REDUNDANT) and (planned[:, :128] != np.arange(128)).any(axis=1).all()

    asked = [
        ask(checker.engines, node.started, system.gpu, checker.checkpoint(system), None, rank) for rank in range(GPUS)
    ]
    answers = [asking(None).result() for asking in asked]
    assert [answer.failures for answer in answers] == [[]] * GPUS
    for layer in (0, 47):
        assert [expert for answer in answers for expert in answer.slots[str(layer)]] == planned[layer].tolist()


@pytest.mark.parametrize("shift", [0, 1])
def test_gpt_oss_loads_its_experts_in_checkpoint_order_whatever_the_placement(checker, tmp_path, shift):
    path = tmp_path / "placement.json"
    path.write_text(json.dumps({"physical_to_logical_map": [np.roll(np.arange(128), shift).tolist()] * 36}))
    options = {"model": "gpt-oss-120b", "gpu": "h200", "gpus": 2, "pin": ["aggregated.gpus=2", "aggregated.ep=2"]}
    placed = replace(checker, variant=Variant(arguments=("--init-expert-location", str(path))))
    (node,) = placed.case(Case("gpt-oss", DEFAULTS | options)).nodes

    assert node.answer.slots["0"] == list(range(64))
    wrong = "slots: in layer 0 the router sends expert 127's tokens to slot 0, which holds expert 0"
    assert node.answer.failures == ([wrong] if shift else [])
