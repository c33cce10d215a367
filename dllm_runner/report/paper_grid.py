"""The rows and columns of a paper's table, before they are written in any format."""

from dataclasses import dataclass, field, replace

from dllm_runner.report.tables import ScoreCell, Table, render
from dllm_runner.results import Results, Scale


@dataclass(frozen=True)
class Column:
    title: str
    task: str = ""  # Empty for the mean and the costs.
    metric: str = ""
    scale: Scale = Scale.NUMBER
    higher_wins: bool | None = None
    cost_of: str = ""  # For a cost, the title of its task's column.
    style: str = ""  # For a cost, the format of its numbers.
    unit: str = ""  # Follows each number, except in CSV.
    csv_only: bool = False

    def write(self, value: float) -> str:
        return format(value, self.style) if self.style else self.scale.figure(value)


@dataclass
class PaperRow:
    """A run, several runs that are averaged, or a recipe's published scores."""

    name: str
    model: str = ""  # The heading of the row's group. It is empty where the table has no groups.
    cells: dict[Column, ScoreCell] = field(default_factory=dict)
    runs: dict[Column, list[Results]] = field(default_factory=dict)  # Empty in a published row.

    @property
    def full_name(self) -> str:
        return f"{self.model}, {self.name}" if self.model else self.name


@dataclass
class PaperTable:
    columns: list[Column]
    rows: list[PaperRow]
    legend: list[str]  # Sentences that say what the columns hold.

    def render(self, form: str, *, intervals: bool = True, width: int | None = None) -> str:
        """`form` is text, markdown, latex or csv. Text that is wider than `width` is split into several tables."""
        is_csv, has_groups = form == "csv", any(row.model for row in self.rows)
        columns = [column for column in self.columns if is_csv or not column.csv_only]
        kinds = [(row.model, bool(row.cells) and not row.runs) for row in self.rows]  # Published rows are a kind too.
        rules = [index for index in range(1, len(kinds)) if kinds[index] != kinds[index - 1]]

        def cell(score: ScoreCell | None, column: Column) -> ScoreCell | None:
            def write(value: float) -> str:
                return column.write(value) + ("" if is_csv else column.unit)

            return score and replace(score, write=write, interval=score.interval if intervals else None)

        labels = ["Model"] * has_groups + ["Run"]
        titles = [f"{column.cost_of} {column.title}".strip() if is_csv else column.title for column in columns]
        rows = [
            [
                *[row.model if is_csv or index in (0, *rules) else ""] * has_groups,
                row.name,
                *(cell(row.cells.get(column), column) for column in columns),
            ]
            for index, row in enumerate(self.rows)
        ]
        table = Table(
            [*(label.lower() if is_csv else label for label in labels), *titles],
            rows,
            legend=" ".join(self.legend),
            rules=rules,
            labels=len(labels),
            details=[index for index, column in enumerate(columns, start=len(labels)) if column.cost_of],
        )
        return render(table, form, width)
