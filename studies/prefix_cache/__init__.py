"""Which prompts are found in a cache of finite size, and the plan that follows from that."""

from studies.prefix_cache.curve import HitCurve
from studies.prefix_cache.planning import HitSearch, at_its_own_hit
from studies.prefix_cache.summary import PrefixCache
