"""The speed benchmark's results as a bar chart, with the fastest peer of each workload."""

from html import escape

from benchmarks.results import OURS, WorkloadResult, fastest_peer, times_as_fast

TITLE = "Speed relative to the fastest peer"

# The chart's layout, in pixels.
_CHART_WIDTH = 720
_TITLE_HEIGHT = 52
_WORKLOAD_HEIGHT = 74
_TEXT_LEFT = 20
_BAR_LEFT = 100
_BAR_HEIGHT = 18
_BAR_SPACING = 21  # from the top of one bar to the top of the next
_LONGEST_BAR = 470
_BASELINE = 14  # of a bar's text, below the bar's top
_GAP = 8
_OUR_COLOUR = "#0969da"
_PEER_COLOUR = "#8c959f"


def svg(rows: list[WorkloadResult]) -> str:
    """Every row needs a peer.

    The chart has its own background, since an image cannot know its page's theme.
    """
    highest_ratio = max(times_as_fast(row, fastest_peer(row)) for row in rows)
    peer_width = _LONGEST_BAR / max(1, highest_ratio)
    height = _TITLE_HEIGHT + _WORKLOAD_HEIGHT * len(rows)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_CHART_WIDTH}" height="{height}"'
        f' viewBox="0 0 {_CHART_WIDTH} {height}"'
        ' font-family="system-ui, sans-serif" font-size="14" fill="#1f2328">',
        f'<rect width="{_CHART_WIDTH}" height="{height}" rx="8" fill="#f6f8fa"/>',
        f'<text x="{_TEXT_LEFT}" y="30" font-size="16" font-weight="600">'
        f"{TITLE} (longer is faster)</text>",
    ]
    for index, row in enumerate(rows):
        name = escape(row["title"])
        name_y = _TITLE_HEIGHT + _GAP + _WORKLOAD_HEIGHT * index
        lines.append(f'<text x="{_TEXT_LEFT}" y="{name_y}" font-weight="600">{name}</text>')

        peer = fastest_peer(row)
        ratio = times_as_fast(row, peer)
        our_label = f"{ratio:.1f}&#215;, {row['engines'][OURS]['seconds']:.1f} s"
        peer_label = f"{row['engines'][peer]['seconds']:.1f} s"
        top = name_y + _GAP
        lines += _bar(OURS, top, ratio * peer_width, _OUR_COLOUR, our_label)
        lines += _bar(peer, top + _BAR_SPACING, peer_width, _PEER_COLOUR, peer_label)
    lines.append("</svg>")
    return "\n".join(lines) + "\n"


def _bar(engine: str, top: int, width: float, colour: str, label: str) -> list[str]:
    text_y = top + _BASELINE
    return [
        f'<text x="{_TEXT_LEFT}" y="{text_y}">{engine}</text>',
        f'<rect x="{_BAR_LEFT}" y="{top}" width="{width:.0f}" height="{_BAR_HEIGHT}"'
        f' fill="{colour}"/>',
        f'<text x="{_BAR_LEFT + width + _GAP:.0f}" y="{text_y}">{label}</text>',
    ]
