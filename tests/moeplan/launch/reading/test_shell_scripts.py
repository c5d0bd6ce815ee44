import pytest

from costmodel import catalog
from costmodel.errors import InputError
from moeplan.launch.reading.reader import read_running

TP4 = [
    '[Unit]\nDescription=A (b)\n[Service]\nExecStart=/bin/vllm serve m \\\n -tp ${TP}\nEnvironment="TP=4"',
    "vllm serve m --tensor-par $(echo '8 / 2' | bc)",
    'if [ "$RANK" = 0 ]; then A="--port 1"; else A="--headless -r $RANK"; fi; vllm serve m -tp 4 $A',
    "$ vllm serve m \\\r\n>   -tp 4\r\nINFO 10-01 engine (pid=3) started\r\n",
    "(env) root@gpu-1:/work# vllm serve m --tensor_parallel_size=4",
    "Start it:\n```bash\nvllm serve <model> --port <port> \\ \n  -tp 4\n```\nThat's all.",
    "vllm serve m \\\n  # -tp 2 \\\n  --tensor-parallel-size 4",
    "vllm serve m \\\n  `# the size` \\\n  -tp 4 \\\n",
    "vllm serve --trust-remote-code m -tp 2 -tp 4",
    'TP="${TP:-${N:-4}}"; nohup env A=1 vllm serve m -tp "$TP" > log 2>&1 &',
    ": ${TP:=4}\nvllm serve m > log -tp $TP",
    'if [ -z "$TP" ]; then TP=4; fi\n[ -n "$KEY" ] || exit 1\nvllm serve m -tp $TP 2>&1 | tee log',
    "N=16; P=2; let 'N /= P'; ((P++)); vllm serve m -tp $((N > 4 ? N / (P - 1) : 1))",
    'a=(--port 1 # a comment\n -tp); a+=(4); cd /x && exec vllm serve m "${a[@]}" "$@"',
    'A="--port 1"\nA="$A \\\n -tp 4"\n[ "$DEBUG" = 1 ] && A+=" --uvicorn-log-level debug"\nvllm serve m $A $EXTRA',
    'CMD="vllm serve m -tp 4"; echo "$CMD"; echo vllm serve m; eval $CMD; pkill trtllm-serve',
    'up() { local n=$1; shift; vllm serve m -tp "$n" "$@"; }\nunused() { vllm serve m; }\nn=2; up 4 --port 1',
    'declare -A tp=([small]=2 [large]=4); size=large; vllm serve m -tp "${tp[$size]}"',
    "G=0,1,2,3; IFS=, read -ra ids <<< $G; vllm serve m -tp ${#ids[@]}",
    "name=m-tp4.x; n=${name##*tp}; vllm serve m -tp ${n%.*}",
    "MODE=${1:-big}; case $MODE in small) T=2;; big|large) T=4;; esac; vllm serve m -tp $T",
    'T=4; while [[ $# -gt 0 ]]; do case "$1" in --tp) T=$2; shift 2;; esac; done; vllm serve m -tp $T',
    "while true; do vllm serve m -tp 4; sleep 5; done",
    'T=4; srun -N1 --container-image=x bash -lc "uv run vllm serve m -tp $T"',
    "ssh -p 22 $HOST 'cd /x; /opt/venv/bin/vllm serve m -tp 4'",
    "tmux new -d -s a 'vllm serve m -tp 4'",
    "$PYTHON -u -m vllm.entrypoints.openai.api_server --model m -tp 4\nvllm bench serve --model m",
    "sudo docker run -itd --rm --gpus all -v ~/.cache:/c --ipc=host vllm/vllm-openai:v0.11.0 --model m -tp 4",
    "docker run $OPTIONS -e T=4 --entrypoint bash $IMAGE -c 'vllm serve m -tp $T'",
    "id=$(docker run -d vllm/vllm-openai org/m -tp 4)",
    "docker exec -i box bash <<'EOF'\nT=4\nvllm serve m -tp $T\nEOF",
    "T=4\ncat > /tmp/c.yaml <<EOF\n  tensor-parallel-size: $T\n  port: $PORT\nEOF\nvllm serve m --config /tmp/c.yaml",
    "cat <<EOF | sudo tee c.yml\ntp_size: 4\nEOF\nsglang serve --config c.yml",
    "f=$(mktemp); echo 'tensor_parallel_size: 4' > $f; mpirun -n 1 trtllm-serve m --extra_llm_api_options $f",
    'if [ "$FAST" = 1 ]; then vllm serve m -tp 4 --port 1; else vllm serve m -tp 4 --port 2; fi',
]


@pytest.mark.parametrize("script", TP4)
def test_ways_to_write_one_server(fleet, script):
    assert fleet(script) == "1 aggregated 4/1/4"


@pytest.mark.parametrize(
    "loop", ["for i in 0 1 2", "for i in {0..2}", "N=3; for i in $(seq 0 $((N-1)))", "for ((i=0; i<3; i++))"]
)
def test_a_loop_starts_several(fleet, loop):
    script = f"{loop}; do CUDA_VISIBLE_DEVICES=$((2*i)),$((2*i+1)) vllm serve m -tp 2 --port 800$i & done; wait"
    assert fleet(script) == "3 aggregated 2/1/2"


@pytest.mark.parametrize(
    "script",
    [
        "{0} --node-rank $RANK",
        "{0} --node-rank 1",
        "{0} --node-rank 0\n{0} --node-rank 1",
        "for r in 0 1; do ssh node$r {0} --node-rank $r & done",
        'if [ "$SLURM_PROCID" = 0 ]; then {0} --node-rank 0; else {0} --node-rank $SLURM_PROCID; fi',
        "r=0; for host in $(scontrol show hostnames); do srun -w $host {0} --node-rank $r & r=$((r+1)); done",
    ],
)
def test_nodes_are_one_instance(fleet, script):
    assert fleet(script.format("sglang serve --tp 16 --nnodes 2 --dist-init-addr $HEAD:1")) == "1 aggregated 16/1/16"


def test_data_parallelism_without_attention_dp_is_replicas(fleet):
    assert fleet("sglang serve --tp 2 --dp 4") == "4 aggregated 2/1/2"
    assert fleet("vllm serve m -tp 2 -dp 4") == "1 aggregated 8/1/2"


def test_scripts_that_call_each_other(fleet):
    files = {
        "env.sh": "export TP=2",
        "server.sh": 'source "$(dirname "$0")/env.sh"\nsglang serve --tp $TP --disaggregation-mode $1',
        "all.sh": "./server.sh prefill &\nfor i in 1 2; do bash /opt/app/server.sh decode & done",
        "old/run.sh": "sglang serve --tp 8",
    }
    assert fleet(files) == "1 prefill 2/1/2, 2 decode 2/1/2"


def test_each_server_has_its_file_as_it_was_then(fleet):
    script = """
        start() {
          printf 'tensor_parallel_size: %s\\ncache_transceiver_config:\\n  backend: UCX\\n' $1 > c.yml
          trtllm-serve m --config c.yml --port $2 &
        }
        start 4 8002; start 2 8001
        cat > d.yml <<EOF
        context_servers: {urls: ["localhost:8001"]}
        generation_servers: {urls: ["a:8002", "b:8002"]}
        EOF
        trtllm-serve disaggregated -c d.yml
    """
    assert fleet(script) == "1 prefill 2/1/2, 2 decode 4/1/4"


@pytest.mark.parametrize(
    ("script", "name"),
    [
        ("vllm serve m -tp $TP", "TP"),
        ("vllm serve m -tp $((NODES * 2))", "NODES"),
        ("TP=$1; vllm serve m -tp $TP", "TP"),
        ("GPUS=$(nvidia-smi -L | wc -l); vllm serve m -tp $GPUS", "GPUS"),
        ('[ "$EP" = 2 ] && A=--enable-expert-parallel\nvllm serve m -tp 2 $A', "EP"),
        ('if [ "$BIG" = 2 ]; then vllm serve m -tp 8; else vllm serve m -tp 4; fi', "BIG"),
        ("for i in $(seq $COUNT); do vllm serve m & done", "COUNT"),
        ('vllm serve m --speculative-config "{\\"num_speculative_tokens\\": $K}"', "K"),
    ],
)
def test_a_variable_that_matters_is_asked_for(read, monkeypatch, script, name):
    monkeypatch.setenv(name, "2")
    with pytest.raises(InputError, match=f"--set {name}=VALUE"):
        read(script)
    assert read(script, **{name: "2"}).pools


def test_an_unknown_model_and_unknown_flags(read):
    running = read("sglang serve --model $M --host $H --log-level info --enable-torch-compile --schedule-policy lpm")
    assert running.pools[0].model is None
    assert running.unread_flags == ["--enable-torch-compile", "--schedule-policy"]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("vllm bench serve --model m", "found no SGLang"),
        ("vllm serve m -tp eight", "line 1: -tp needs a whole number"),
        ("sglang serve --tp 8 --ep 3", "--ep does not divide"),
        ("trtllm-serve m --config /etc/none/c.yml", "c.yml, which is not among the files"),
        ("vllm serve m --speculative-config {method:mtp}", "not valid JSON"),
        ('vllm serve m --served-model-name "a -tp 4', "syntax"),
        ("f() { f; f; }; f; vllm serve m", "too long"),
    ],
)
def test_bad_input(read, monkeypatch, script, message):
    monkeypatch.setattr("moeplan.launch.reading.shell.MAX_STEPS", 2000)
    with pytest.raises(InputError, match=message):
        read(script)


def test_nothing_is_run_or_written(read, tmp_path):
    made = tmp_path / "made"
    read(f"touch {made}; A=$(touch {made}); echo `touch {made}` > {made}; eval 'touch {made}'; vllm serve m")
    assert not made.exists()


@pytest.mark.parametrize(
    "text",
    [
        "HF_TOKEN=hush vllm serve https://me:hush@hub/m?sig=hush --api-key hush hush --new-token --hush --other=hush",
        'vllm serve m --kv-transfer-config \'{"kv_connector":"C","kv_connector_extra_config":{"url":"hush"}}\'',
        'vllm serve m -sc \'{"model":"s3://a:hush@b/c","hf_token":"hush","num_speculative_tokens":1}\'',
        "vllm serve m -tp hush",
        "vllm serve m -tp $(curl -H 'Key: hush' x)",
        "vllm serve m --config https://me:hush@x/c.yml?hush",
        "echo 'a: [hush' > c.yml; vllm serve m --config c.yml",
        "vllm serve m --api-key 'hush",
        "kind: Pod\nspec: *hush",
        "services: {a: {image: 'me:hush@vllm', command: '--model m --api-key hush', environment: [KEY=hush]}}",
    ],
)
def test_secrets_reach_nothing(tmp_path, text):
    (tmp_path / "file").write_text(text)
    try:
        running = read_running([tmp_path / "file"], {"TOKEN": "hush"}, catalog.gpu("h200"))
        shown = repr([running, [pool.line for pool in running.pools]])
    except InputError as error:
        shown = str(error)
    assert "hush" not in shown.replace(str(tmp_path), "")
