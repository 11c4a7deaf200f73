"""What the two reports share: text that is safe for its medium, titles and captions."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

Safe = Callable[[object], str]  # text.printable for a terminal, or text.escaped for Markdown
NO_MATPLOTLIB = (
    'Figures need matplotlib: run `pip install ".[plot]"` in a clone, and run this again.'
)


def listed(names: Sequence[str]) -> str:
    """As in "a, b and c"."""
    if len(names) < 2:
        return "".join(names)
    return f"{', '.join(names[:-1])} and {names[-1]}"


def joined(*sentences: str) -> str:
    """One paragraph, of the sentences that are not empty."""
    return " ".join(sentence for sentence in sentences if sentence)


def marked(title: str, simulated: bool) -> str:
    """A table's or a figure's title. It says if the EEG is simulated, in case it is seen alone."""
    return f"{title} (simulated)" if simulated else title


def image(title: str, file: str, caption: str) -> str:
    return f"![{title}]({file})\n\n*{title}.* {caption}"


def error_bars(fits_per_mark: Collection[int]) -> str:
    """A caption's sentence on what `drawing.mean_and_error` draws."""
    if max(fits_per_mark) == 1:
        return "Error bars are 95% intervals."
    if min(fits_per_mark) > 1:
        return "Error bars are ± SD over fits."
    return "Error bars are ± SD over fits, or a single fit's 95% interval."
