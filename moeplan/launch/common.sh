set -euo pipefail
here=$(CDPATH= cd -- "$(dirname "${BASH_SOURCE[0]}")" && pwd)

fail() {
  printf 'Error: %s\n' "$*" >&2
  exit 2
}

# need_number NAME VALUE LIMIT
need_number() {
  [[ $2 =~ ^(0|[1-9][0-9]{0,8})$ ]] && (($2 < $3)) || fail "$1 must be 0 to $(($3 - 1)), not '$2'. Usage: $usage"
}

# Sets `hosts`, by node.
read_hosts() {
  local file=${HOSTS:-$here/hosts.txt} host
  if ((node_count == 1)) && [[ -z ${HOSTS:-} && ! -e $file ]]; then
    hosts=(127.0.0.1)
    return
  fi
  [[ -r $file && ! -d $file ]] ||
    fail "cannot read $file. List the $node_count nodes there, one address a line, or set HOSTS to such a file."
  hosts=()
  while read -r host _ || [[ $host ]]; do
    host=${host%$'\r'}
    [[ $host && $host != \#* ]] || continue
    [[ $host =~ ^[[:alnum:]][[:alnum:]._-]*$ ]] || fail "'$host' in $file is no host name or IPv4 address."
    hosts+=("$host")
  done <"$file"
  ((${#hosts[@]} >= node_count)) || fail "$file lists ${#hosts[@]} nodes, and the plan needs $node_count."
}

# take_seat INSTANCE RANK: looks up `seats`, whose rows hold an instance's first GPU and then its nodes.
take_seat() {
  need_number INSTANCE "${1-}" ${#seats[@]}
  read -r -a nodes <<<"${seats[$1]}"
  first_gpu=${nodes[0]}
  nodes=("${nodes[@]:1}")
  need_number RANK "${2-}" "$ranks"
  rank=$2
  read_hosts
  head=${hosts[nodes[0]]}
  port=$((server_port + first_gpu))
  rendezvous_port=$((20000 + 100 * first_gpu))  # engines take a run of ports from here
}

# own_gpus COUNT: the GPUs of an instance that shares its node.
own_gpus() {
  local gpu list=$first_gpu
  for ((gpu = 1; gpu < $1; gpu++)); do list+=,$((first_gpu + gpu)); done
  echo "$list"
}

# Waits for the instances started in the background, passes a stop on to them, and fails if one did.
wait_for_all() {
  local pid status=0
  trap 'kill "${pids[@]}" 2>/dev/null || true' INT TERM
  for pid in "${pids[@]}"; do wait "$pid" || status=$?; done
  return $status
}
