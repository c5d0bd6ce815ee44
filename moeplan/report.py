def plan_report(plan):
    return ""
