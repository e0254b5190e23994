"""Qualtrics: survey responses. The user names the question that holds the text."""

from ray_persona.corpus.platforms.base import NOT_A_POST, Platform, Rule

QUALTRICS = Platform(
    name="qualtrics",
    signature=("ResponseId", "RecordedDate or StartDate"),
    user="ResponseId",
    is_user_fallback=True,
    time="RecordedDate or StartDate",
    rules=(Rule(NOT_A_POST, "ResponseId", r'Response ID|\{"ImportId.*'),),  # the second and third header rows
)
