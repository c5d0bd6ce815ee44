"""A fleet that follows a rate curve: layouts chosen once, and a count of instances for each window."""

from studies.day.counts import Changes
from studies.day.curve import Day
from studies.day.goal import DayGoal
from studies.day.timetable import Timetable
from studies.day.windows import best_timetables
