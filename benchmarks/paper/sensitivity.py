"""The experiments of "Fairness seen as Global Sensitivity Analysis"."""

import polars as pl
from matplotlib.figure import Figure
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import evenhand as eh
from benchmarks.coverage.cells import get_subject
from benchmarks.pages import fill, save_figure, table
from benchmarks.speed.timing import get_data_path
from evenhand._results.document import Row
from evenhand.simulate.sensitivity import CASES

_ROW_COUNT = 20_000
_SOBOL = ("sobol", "sobol_total", "sobol_ind", "sobol_total_ind")
_CVM = {"cvm": "cvm: the input and its proxies", "cvm_ind": "cvm_ind: other inputs held fixed"}


def main() -> None:
    causal = {"through x": "causal: through x", "both": "causal: both", "direct": "causal: direct"}
    tables = {
        "examples": _tabulate_simulated({name: name for name in ("direct", "bouncing", "joint")}),
        "causal": _tabulate_simulated(causal, all_inputs=True),
        "intersectional": _tabulate_simulated({"s1 × s2": "intersectional"}),
        "adult": _tabulate_fitted("adult", "income", ["sex", "race"], []),
        "compas": _tabulate_fitted("compas", "two_year_recid", ["race", "sex"], ["decile_score"]),
    }
    for name, text in tables.items():
        fill("paper-sensitivity.md", name, text)


def _tabulate_simulated(cases: dict[str, str], all_inputs: bool = False) -> str:
    table_rows = []
    for title, name in cases.items():
        case = CASES[name]
        results = {
            source: eh.sensitivity(
                case.draw(_ROW_COUNT), all_inputs=all_inputs, **case.get_arguments(with_model)
            )
            for source, with_model in (("model", True), ("table", False))
        }
        for attribute in dict.fromkeys(
            get_subject(row) for row in results["model"].rows if row.metric == "sobol"
        ):
            truth = [f"{case.truth[metric, attribute]:.3f}" for metric in _SOBOL]
            table_rows.append([title, attribute, "truth", *truth, ""])
            for source, result in results.items():
                cells = [
                    _format_estimate(_find_row(result, metric, attribute)) for metric in _SOBOL
                ]
                table_rows.append(["", "", source, *cells, _format_verdict(result, attribute)])
    return table(
        ["Case", "Input", "From", *(f"`{metric}`" for metric in _SOBOL), "Diagnosis"], table_rows
    )


def _tabulate_fitted(name: str, outcome: str, sensitive: list[str], excluded: list[str]) -> str:
    """Fit two classifiers on half of the rows, and analyse them on the other half."""
    rows = pl.read_csv(get_data_path(f"{name}.csv")).drop(excluded)
    rows = rows.with_columns(pl.col(pl.String).fill_null("unknown"))
    rows = rows.sample(fraction=1, shuffle=True, seed=0)
    train, test = rows[: len(rows) // 2], rows[len(rows) // 2 :].drop(outcome)
    labels = [column for column, dtype in test.schema.items() if dtype == pl.String]
    results = {}
    for title, learner in (
        ("logistic regression", LogisticRegression(max_iter=1_000)),
        ("gradient boosting", HistGradientBoostingClassifier(early_stopping=True, random_state=0)),
    ):
        encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        preprocessor = make_column_transformer((encoder, labels), remainder=StandardScaler())
        model = make_pipeline(preprocessor, learner).fit(train.drop(outcome), train[outcome])
        results[title] = eh.sensitivity(
            test,
            model=model,
            positive=train[outcome].max(),
            sensitive=sensitive,
            all_inputs=True,
            metrics=list(_CVM),
        )
    save_figure(_plot_indices(results), f"sensitivity-{name}")
    table_rows = [
        [
            title,
            attribute,
            *(_format_estimate(_find_row(result, metric, attribute)) for metric in _CVM),
        ]
        for title, result in results.items()
        for attribute in (*sensitive, " & ".join(sensitive))
    ]
    return table(["Model", "Input", "`cvm`", "`cvm_ind`"], table_rows)


def _plot_indices(results: dict[str, eh.Result]) -> Figure:
    last_result = [*results.values()][-1]
    single_input_rows = [
        row for row in last_result.rows if row.metric == "cvm" and len(row.attribute) == 1
    ]
    inputs = [get_subject(row) for row in sorted(single_input_rows, key=lambda row: row.estimate)]
    figure = Figure((9, 1.4 + 0.3 * len(inputs)), layout="constrained")
    panels = figure.subplots(1, len(_CVM), sharex=True, sharey=True)
    for axes, (metric, heading) in zip(panels, _CVM.items(), strict=True):
        for (title, result), offset, marker in zip(
            results.items(), (0.15, -0.15), "os", strict=True
        ):
            rows = [_find_row(result, metric, attribute) for attribute in inputs]
            errors = [
                [row.estimate - row.low for row in rows],
                [row.high - row.estimate for row in rows],
            ]
            positions = [index + offset for index in range(len(inputs))]
            values = [row.estimate for row in rows]
            axes.errorbar(values, positions, xerr=errors, fmt=marker, markersize=4, label=title)
        axes.set(title=heading, yticks=range(len(inputs)), yticklabels=inputs)
        axes.grid(alpha=0.3)
    panels[0].set_xlim(left=0)
    panels[0].legend(loc="lower right")
    return figure


def _find_row(result: eh.Result, metric: str, attribute: str) -> Row:
    return next(row for row in result.rows if (row.metric, get_subject(row)) == (metric, attribute))


def _format_verdict(result: eh.Result, attribute: str) -> str:
    entries = [
        entry
        for entry in result.details["diagnosis"]
        if " & ".join(entry["attribute"]) == attribute
    ]
    return ", ".join(path for entry in entries for path in entry["paths"] or [entry["verdict"]])


def _format_estimate(row: Row) -> str:
    return f"{row.estimate:.3f} ({row.low:.3f}, {row.high:.3f})"
