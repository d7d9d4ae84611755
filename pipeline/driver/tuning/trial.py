"""A trial of a search, and its state in storage."""

from typing import Any, NamedTuple

from pipeline.runs.metric_log import SELECTION_SCORE, read_pages
from pipeline.runs.run import Run
from preprocess.common.storage import Location


class Trial(NamedTuple):
    settings: list[str]
    run: Run
    metric: str
    sign: int  # which makes a lower score the better one

    @property
    def ended_file(self) -> Location:
        """Says why a trial has no result and will get none."""
        return self.run.folder / "ended.json"

    @property
    def is_over(self) -> bool:
        return self.run.result_file.is_file() or self.ended_file.is_file()

    def history(self) -> dict[int, float]:
        """Its metric at each validated step, without the rows that set the intervals."""
        records = (record for page in read_pages(self.run.metric_log, 0) for record in page)
        return {
            r["step"]: r["metrics"].get(SELECTION_SCORE, r["metrics"][self.metric])
            for r in records
            if self.metric in r["metrics"]
        }

    def summary(self) -> dict[str, Any]:
        """A trial that has not ended counts as failed, and the next command retries it."""
        summary: dict[str, Any] = {"settings": self.settings}
        if self.run.result_file.is_file():
            result = self.run.result_file.read_json()
            value = result.get(SELECTION_SCORE, result["metrics"][self.metric])
            return summary | {"state": "finished", self.metric: value}
        summary |= self.ended_file.read_json() if self.is_over else {"state": "failed"}
        if history := self.history():
            summary[self.metric] = self.sign * min(self.sign * value for value in history.values())
        return summary
