"""From the time of a pass to an instance's throughput, TPOT and TTFT."""
