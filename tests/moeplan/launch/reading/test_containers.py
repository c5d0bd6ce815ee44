import pytest

from costmodel.errors import InputError

COMPOSE = """
    x-server: &server
      image: lmsysorg/sglang:v0.5.10.post1-cu130
      entrypoint: python3 -m sglang.launch_server
    services:
      decode:
        <<: *server
        command: >
          --model-path ${MODEL} --tp ${TP:-2} --disaggregation-mode decode
        deploy: {replicas: "${COPIES}"}
      prefill:
        <<: *server
        entrypoint: [bash, -c]
        command: ["sglang serve --model ${MODEL} --tp $$SIZE --disaggregation-mode prefill"]
        environment: [SIZE=8]
      cache: {image: redis}
"""
PODS = """
    kind: %s
    metadata: {name: a}
    spec:
      replicas: 4
      template:
        spec:
          containers:
          - image: vllm/vllm-openai:v0.11.0
            args: [--model, m, --tensor-parallel-size, $(TP)]
            envFrom: [{configMapRef: {name: sizes}}]
            resources: {limits: {nvidia.com/gpu: 8}}
    ---
    kind: ConfigMap
    metadata: {name: sizes}
    data: {TP: "%d"}
"""
OLD_DYNAMO = """
    apiVersion: nvidia.com/v1alpha1
    kind: DynamoGraphDeployment
    metadata: {name: a}
    spec:
      envs: [{name: MODEL, value: org/m}]
      services:
        Frontend: {componentType: frontend, replicas: 2}
        VllmDecodeWorker:
          componentType: worker
          replicas: 3
          multinode: {nodeCount: 2}
          resources: {limits: {gpu: "8"}}
          extraPodSpec:
            mainContainer:
              command: [/bin/sh, -c]
              args: ["python3 -m dynamo.vllm --model $MODEL -dp 16 -ep 2>&1 | tee log"]
        VllmPrefillWorker:
          extraPodSpec:
            mainContainer:
              args: ["python3 -m dynamo.vllm --model $MODEL -tp 4 --is-prefill-worker"]
"""


def test_compose(read, fleet):
    files = {"compose.yml": COMPOSE, ".env": "MODEL='org/m'\nexport TP=4 # of each\nCOPIES=3"}
    assert fleet(files) == "1 prefill 8/1/8, 3 decode 4/1/4"
    assert fleet(files, COPIES="2") == "1 prefill 8/1/8, 2 decode 4/1/4"
    assert {(pool.model, pool.engine_version) for pool in read(files).pools} == {("org/m", "0.5.10.post1")}
    with pytest.raises(InputError, match="--set COPIES=VALUE"):
        read({"compose.yml": COMPOSE})


def test_pods_are_instances_or_their_nodes(fleet):
    assert fleet({"a.yaml": PODS % ("Deployment", 8)}) == "4 aggregated 8/1/8"
    assert fleet({"a.yaml": PODS % ("StatefulSet", 16)}) == "2 aggregated 16/1/16"


def test_a_manifest_within_a_script(fleet):
    assert fleet(f"    cat <<'EOF' | kubectl apply -f -{PODS % ('Deployment', 8)}    EOF") == "4 aggregated 8/1/8"


def test_dynamos_first_api(read, fleet):
    assert fleet({"a.yaml": OLD_DYNAMO}) == "1 prefill 4/1/4, 3 decode 16/16/1"
    assert read({"a.yaml": OLD_DYNAMO}).pools[1].model == "org/m"


def test_a_mounted_script_counts_once_for_each_container(fleet):
    service = (
        "{image: x, command: /app/start.sh, volumes: ['./serve.sh:/app/start.sh'], environment: {TP: 2}, scale: 2}"
    )
    files = {"serve.sh": "vllm serve m -tp $TP", "compose.yaml": f"services: {{a: {service}}}"}
    assert fleet(files) == "2 aggregated 2/1/2"


@pytest.mark.parametrize(
    ("text", "engine"),
    [
        ("model: m\ntensor-parallel-size: 8\nenable-expert-parallel: true", "vllm"),
        ("model-path: m\ntp-size: 8\nep-size: 8\nchunked-prefill-size: 4096", "sglang"),
        ("tensor_parallel_size: 8\nmoe_expert_parallel_size: 8", "trtllm"),
    ],
)
def test_an_engines_own_yaml(read, fleet, text, engine):
    files = {"a.yaml": text, "prometheus.yml": "global: {scrape_interval: 5s}", "chart.yaml": "a: {{ .Values.a }}"}
    assert fleet(files) == "1 aggregated 8/8/8"
    assert read(files).pools[0].engine == engine


def test_yaml_that_any_engine_could_read(read):
    with pytest.raises(InputError, match="could be for"):
        read({"a.yaml": "tensor_parallel_size: 8"})


def test_slots_give_redundant_experts_where_the_model_is_known(read):
    files = {"c.yaml": "moe_config: {load_balancer: /x/slots.yaml}", "slots.yaml": "num_slots: 288"}
    for model, redundant in ("/models/DeepSeek-V3", 32), ("/models/mine", 0):
        (pool,) = read(files | {"run.sh": f"trtllm-serve {model} --config c.yaml"}).pools
        assert (pool.expert_slots, pool.settings.redundant_experts) == (288, redundant)
