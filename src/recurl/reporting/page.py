"""The report's HTML. Everything that comes from a run passes through `escape`."""

from collections.abc import Callable, Sequence
from html import escape

from recurl.reporting import tables
from recurl.reporting.chart import Line, chart, colour
from recurl.reporting.groups import SPEED, Group, Record
from recurl.wording import counted

_TITLES = {
    "return": "Return, mean of the last 20 episodes",
    "eval_return": "Return in evaluation",
    "env_return": "Return that the env reports",
    "eval_env_return": "Return that the env reports, in evaluation",
    "success": "Success rate",
    "eval_lead": "Lead over the best agent so far",
    "eval_success": "Success rate in evaluation",
    "length": "Episode length",
    SPEED: "Steps a second",
}
_UNCHARTED = {"steps", "seconds", "episodes", "best_eval_return"}
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 64rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem; margin: 2.5rem 0 .5rem } h2 { font-size: 1.15rem; margin: 2rem 0 .5rem }
figure { margin: 0 } figure > svg { width: 100%; display: block }
figcaption, summary { font-weight: 500 } summary, label { cursor: pointer }
svg + figcaption, .note { font-weight: 400; opacity: .7; font-size: .875rem }
.grid { display: grid; gap: 1rem 1.5rem;
  grid-template-columns: repeat(auto-fill, minmax(17rem, 1fr)) }
.legend { position: sticky; top: 0; z-index: 1; background: Canvas; padding: .5rem 0 }
.legend label { display: inline-block; margin-right: 1.2rem }
header h2 { margin-top: 0 } .overview table { width: 100% }
.overview :is(th, td) { min-width: 0; padding-right: .9rem }
.intervals figure { max-width: 40rem; margin-top: 1rem }
.scroll { overflow-x: auto } details { margin: .6rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; min-width: 50% }
th, td { padding: .25rem 1.2rem .25rem 0; text-align: left; vertical-align: top; min-width: 4rem;
  overflow-wrap: break-word; border-bottom: 1px solid #8883 } th { font-weight: 600 }
"""


def page(
    groups: Sequence[Group], gradients: Callable[[Record], str] | None, studies: str, results: str
) -> str:
    """The `studies`, an overview, the `results`, and each env. `gradients` gives a run's map."""
    envs = dict.fromkeys(group.env for group in groups)
    hiding = "".join(
        f"body:has(#show{i}:not(:checked)) .group{i} {{ display: none }}\n"
        for i in range(len(groups))
    )
    sections = (
        _section(env, {i: group for i, group in enumerate(groups) if group.env == env}, gradients)
        for env in envs
    )
    runs = counted(sum(len(group.records) for group in groups), "run")
    overview = f"<header><h2>Overview of {runs}</h2>{tables.overview(groups)}</header>"
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>recurl: {escape(', '.join(envs) or 'study')}</title>"
        f"<style>{_STYLE}{hiding}</style>\n"
        f"<body>{studies}{overview if groups else ''}\n{results}"
        f"{''.join(sections)}</body></html>\n"
    )


def _section(env: str, groups: dict[int, Group], gradients: Callable[[Record], str] | None) -> str:
    records = [record for group in groups.values() for record in group.records]
    found = dict.fromkeys(name for r in records for name in r.series if name not in _UNCHARTED)
    results = [name for name in _TITLES if name in found and name != "return"]
    infos = [name for name in found if name.startswith(("info/", "eval_info/"))]
    learning = [name for name in found if name not in _TITLES and name not in infos]
    parts = [f"<h1>{escape(env)}</h1>", _legend(groups)]
    if "return" in found:
        parts.append(_figure("return", groups, 980, 340))
    else:
        parts.append("<p>No episode has ended yet.</p>")
    if len(records) > len(groups):
        parts.append(
            '<p class="note">Thick lines are means over seeds, and bands reach from the lowest to '
            "the highest, for as long as all seeds ran. Thin lines are single seeds.</p>"
        )
    parts.append(_grid(results, groups))
    if infos:
        parts += ["<h2>The env's own figures</h2>", _grid(infos, groups)]
    if learning:
        parts += ["<h2>Losses and diagnostics</h2>", _grid(learning, groups)]
    if gradients:
        parts.append("<h2>Where the gradient goes</h2>")
        for place, group in enumerate(groups.values()):
            title = escape(f"{group.label} ({group.records[0].path})")
            parts.append(
                f"<details{'' if place else ' open'}><summary>{title}</summary>"
                f"{gradients(group.records[0])}</details>"
            )
    parts += ["<h2>Settings</h2>", tables.settings(list(groups.values()))]
    return "<section>" + "\n".join(parts) + "</section>\n"


def _legend(groups: dict[int, Group]) -> str:
    entries = (
        f'<label><input type="checkbox" id="show{i}" checked '
        f'style="accent-color:{colour(place)}"> {escape(group.label)}'
        f"{f' ({len(group.records)} seeds)' if len(group.records) > 1 else ''}</label>"
        for place, (i, group) in enumerate(groups.items())
    )
    return f'<div class="legend">{"".join(entries)}</div>'


def _grid(metrics: list[str], groups: dict[int, Group]) -> str:
    return f'<div class="grid">{"".join(_figure(m, groups, 320, 200) for m in metrics)}</div>'


def _figure(metric: str, groups: dict[int, Group], width: int, height: int) -> str:
    title = _TITLES.get(metric, metric)
    lines = [
        Line(
            group.label,
            colour(place),
            f"group{i}",
            [record.series[metric] for record in group.records if metric in record.series],
        )
        for place, (i, group) in enumerate(groups.items())
    ]
    picture = chart(title, lines, width, height)
    return f"<figure><figcaption>{escape(title)}</figcaption>{picture}</figure>"
