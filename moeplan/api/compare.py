"""One problem on several GPUs, engines or models, ranked."""

from pathlib import Path
from typing import Any

from costmodel.errors import Infeasible
from moeplan.api.arguments import known_keywords
from moeplan.api.compare_cases import cases
from moeplan.api.comparison import Comparison, RankedPlan, Unmet
from moeplan.api.optimize import plan_for
from moeplan.api.ranking import ranked, ranked_by
from moeplan.documents.problem import Problem
from moeplan.documents.problem_file import config_files, merged_options
from optimizer.progress import Progress


@known_keywords(Problem.model_fields)
def compare(
    config: Problem | str | Path | None = None,
    *,
    lower_precision: bool = True,
    progress: Progress | None = None,
    **options: Any,
) -> Comparison:
    """Plan for every combination of lists in `model`, `gpu` and `engine`. The options are those of `moeplan compare`.

    They win over those of `config`, a Problem or its file. `price` and the dtypes take one value, or one for each GPU.
    With `lower_precision`, a combination gets a second row in the lowest precision that it runs, but for given dtypes.
    Ranks by cost where there are prices, else by the GPUs to buy for a demand, else by throughput.
    """
    rows = cases(merged_options(config, options), lower_precision)
    plans = []
    infeasible = []
    for done, case in enumerate(rows):
        if progress:
            progress(done, len(rows))
        try:
            plans.append(RankedPlan.of(case.label, plan_for(case.problem), case.lowered))
        except Infeasible as error:
            infeasible.append(Unmet(label=case.label, reason=str(error)))
    if not plans:
        raise Infeasible("nothing has a plan." + "".join(f"\n  {row.label}: {row.reason}" for row in infeasible))
    result = Comparison(ranked_by=ranked_by(rows[0].problem), plans=ranked(plans), infeasible=infeasible)
    result._inputs = config_files(config)
    return result
