"""Charts, spectrograms and audio as data URIs, so that an HTML page is self-contained."""

import base64
import io
from collections.abc import Container, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import image
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from clips.audio import encode_audio, resample
from evaluation.step_log import MetricSeries

_MAX_CHART_POINTS = 300
_MIN_SMOOTHED_POINTS = 8
_MP3_SAMPLE_RATE = 24_000


def render_line_chart(
    series_by_label: Mapping[str, MetricSeries | None],
    best_step: int | None = None,
    smoothed_labels: Container[str] = (),
) -> str:
    """Return an SVG line chart as a data URI, with a dotted vertical line at `best_step`.

    A series with more than `_MAX_CHART_POINTS` points is averaged over consecutive bins. One in
    `smoothed_labels` is drawn faintly, under its moving average. None only reserves a color.
    """
    axes, lines_by_label = _create_axes(), {}
    for index, (label, series) in enumerate(series_by_label.items()):
        if not series:
            continue
        point_count, color = min(len(series.steps), _MAX_CHART_POINTS), f"C{index}"
        steps, values = (_compute_bin_means(column, point_count) for column in series)
        style = "o-" if point_count < 20 else "-"
        if label in smoothed_labels and point_count >= _MIN_SMOOTHED_POINTS:
            axes.plot(steps, values, color=color, alpha=0.25, linewidth=1)
            style, values = "-", compute_moving_average(values)
        (lines_by_label[label],) = axes.plot(steps, values, style, color=color, markersize=3)
    if best_step is not None:
        axes.axvline(best_step, color="0.6", linestyle=":")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return _render_svg(axes, lines_by_label if len(series_by_label) > 1 else {})


def compute_moving_average(values: Sequence[float]) -> list[float]:
    """Average over a fifth of `values`. The window is centered, so the curve does not lag."""
    radius = max(1, len(values) // 10)
    return [
        float(np.mean(values[max(index - radius, 0) : index + radius + 1]))
        for index in range(len(values))
    ]


def render_histogram(values_by_label: Mapping[str, Sequence[float]]) -> str:
    """Return overlaid histograms with common bins, as an SVG data URI."""
    axes, patches_by_label = _create_axes(), {}
    bin_edges = np.histogram_bin_edges(np.concatenate(list(values_by_label.values())), 24)
    for label, values in values_by_label.items():
        counts, _ = np.histogram(values, bin_edges)
        patches_by_label[label] = axes.stairs(counts, bin_edges, fill=True, alpha=0.7)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return _render_svg(axes, patches_by_label if len(values_by_label) > 1 else {})


def render_spectrogram(audio: np.ndarray, sample_rate: int) -> str:
    """Return a JPEG data URI of the spectrogram of `audio` [samples], up to 8 kHz.

    The decibel range is fixed, so that the colors of different clips are comparable.
    """
    from scipy import signal  # slow to import, and a page of charts does not need it

    audio = np.pad(resample(audio, sample_rate, 16_000), 192)
    hop_length = int(np.clip(len(audio) // 600, 64, 384))
    _, _, power = signal.spectrogram(audio, window="hann", nperseg=384, noverlap=384 - hop_length)
    jpeg = io.BytesIO()
    decibels = 10 * np.log10(power + 1e-12)
    image.imsave(jpeg, decibels, vmin=-75, vmax=0, cmap="magma", origin="lower", format="jpeg")
    return _encode_data_uri("image/jpeg", jpeg.getvalue())


def encode_audio_data_uri(audio: np.ndarray, sample_rate: int, lossless: bool = False) -> str:
    """Return `audio` [samples] as a data URI: FLAC if `lossless`, and otherwise MP3."""
    if lossless:
        flac = encode_audio(np.clip(audio, -1, 1), sample_rate, "FLAC")
        return _encode_data_uri("audio/flac", flac)
    audio = np.clip(resample(audio, sample_rate, _MP3_SAMPLE_RATE), -1, 1)
    return _encode_data_uri("audio/mpeg", encode_audio(audio, _MP3_SAMPLE_RATE, "MP3"))


def _compute_bin_means(values: Sequence[float], bin_count: int) -> list[float]:
    return [bin_values.mean() for bin_values in np.array_split(values, bin_count)]


def _create_axes() -> Any:
    figure = Figure((3.6, 2.1))
    figure.subplots_adjust(0.16, 0.12, 0.97, 0.96)
    return figure.subplots()


def _render_svg(axes: Any, legend_artists: Mapping[str, Any]) -> str:
    if legend_artists:
        labels = list(map(_escape_mathtext, legend_artists))
        axes.legend(list(legend_artists.values()), labels, frameon=False, fontsize=7)
    axes.tick_params(labelsize=8, colors="0.35")
    axes.spines[["top", "right"]].set_visible(False)
    svg = io.BytesIO()
    # A fixed hash salt and no date make the output deterministic.
    with matplotlib.rc_context({"svg.hashsalt": ""}):
        axes.figure.savefig(svg, format="svg", metadata={"Date": None})
    return _encode_data_uri("image/svg+xml", svg.getvalue())


def _escape_mathtext(text: str) -> str:
    """Escape dollar signs, because matplotlib parses the text between them as TeX."""
    return text.replace("$", r"\$")


def _encode_data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
