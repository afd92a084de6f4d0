"""A bar chart of drain rates."""

import statistics
from html import escape
from pathlib import Path

LEFT, WIDTH, ROW = 190, 440, 24
OURS = ("Pool", "prefork", "Jobs")


def draw(rates, path):
    medians = {name: statistics.median(runs) for name, runs in rates.items() if "plain" not in name}
    scale, parts = WIDTH / max(max(runs) for runs in rates.values()), []
    for n, name in enumerate(sorted(medians, key=medians.get, reverse=True)):
        y, colour = 40 + n * ROW, "#2563eb" if name.startswith(OURS) else "#9ca3af"
        low, high = (LEFT + pick(rates[name]) * scale for pick in (min, max))
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{medians[name] * scale:.0f}" height="17" '
            f'fill="{colour}"/>',
            f'<path d="M{low:.0f} {y + 8.5}H{high:.0f}" stroke="#111"/>',
            f'<text x="{high + 6:.0f}" y="{y + 13}">{medians[name]:,.0f}</text>',
        ]
    title = "Jobs per second on two processes. Blue is celery_jobs, encrypted. Lines span the runs."
    Path(path).write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 700 {50 + len(medians) * ROW}" '
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="#fff"/>\n'
        f'<text x="12" y="22">{title}</text>\n' + "\n".join(parts) + "\n</svg>\n"
    )
