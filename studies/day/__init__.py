"""A fleet that follows a rate curve: layouts chosen once, and a count of instances for each window."""

from studies.day.counts import Changes
from studies.day.curve import Day
from studies.day.layouts import best_timetables
from studies.day.timetable import Timetable
