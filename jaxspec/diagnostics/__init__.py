"""Why isn't it faster? What was accepted, where the time went, and which draft length is best."""

from jaxspec.diagnostics.evaluation import Evaluation, Score, evaluate
from jaxspec.diagnostics.profiling import diagnose, sweep
from jaxspec.diagnostics.questions import Question, read_questions
from jaxspec.diagnostics.reports import Report, Sweep, Times
from jaxspec.diagnostics.text import ColouredText

__all__ = [
    "ColouredText",
    "Evaluation",
    "Question",
    "Report",
    "Score",
    "Sweep",
    "Times",
    "diagnose",
    "evaluate",
    "read_questions",
    "sweep",
]
