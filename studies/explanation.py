from costmodel.spec import Spec


class Explanation(Spec):
    pass


def explain(task, ways, fleet, pools):
    return Explanation()
