//! Draws the two kinds of figure, line charts and maps, with kuva.

use std::sync::Arc;

use itertools::Itertools;
use kuva::prelude::*;

use crate::error::{Error, Result};
use crate::field::Grid;

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [&str; 7] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"];
pub(crate) const MAX_CURVES: usize = COLOURS.len();
/// The largest side of a map. A finer grid is subsampled.
const MAX_PIXELS: usize = 256;

pub(crate) struct Figure {
    /// The stem of the figure's PNG file.
    pub name: String,
    pub title: String,
    content: Content,
}

enum Content {
    Chart(Chart),
    Map { box_size: f64, rows: Vec<Vec<f32>>, label: &'static str, is_error: bool },
}

#[derive(Default)]
pub(crate) struct Chart {
    pub x: Axis,
    pub y: Axis,
    pub curves: Vec<Curve>,
    /// Lines across the chart, each with a label.
    pub verticals: Vec<(f64, String)>,
    pub horizontals: Vec<(f64, String)>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Axis {
    pub label: &'static str,
    pub is_log: bool,
}

impl Axis {
    pub(crate) const WAVENUMBER: Self = Self::log("k [h/Mpc]");

    pub(crate) const fn linear(label: &'static str) -> Self {
        Self { label, is_log: false }
    }

    pub(crate) const fn log(label: &'static str) -> Self {
        Self { label, is_log: true }
    }

    /// A logarithmic axis spans whole decades, so it is taken only if the `curves` span more than one.
    pub(crate) fn suiting(label: &'static str, curves: &[Curve]) -> Self {
        let heights = curves.iter().flat_map(|curve| &curve.points).map(|point| point[1]);
        Self { label, is_log: heights.minmax().into_option().is_some_and(|(least, greatest)| greatest > 10.0 * least) }
    }

    fn can_show(self, value: f64) -> bool {
        value.is_finite() && (value > 0.0 || !self.is_log)
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Style {
    #[default]
    Solid,
    Dashed,
    Dots,
}

#[derive(Default)]
pub(crate) struct Curve {
    /// The curve's entry in the legend. A curve with an empty label has none.
    pub label: String,
    pub colour: usize,
    pub style: Style,
    /// Each point is x, y, and the low and the high edge of a band.
    pub points: Vec<[f64; 4]>,
}

impl Curve {
    pub(crate) fn new(label: impl Into<String>, colour: usize, points: impl IntoIterator<Item = (f64, f64)>) -> Self {
        Self {
            label: label.into(),
            colour,
            style: Style::Solid,
            points: points.into_iter().map(|(x, y)| [x, y, y, y]).collect(),
        }
    }

    pub(crate) fn dashed(self) -> Self {
        Self { style: Style::Dashed, ..self }
    }

    pub(crate) fn dotted(self) -> Self {
        Self { style: Style::Dots, ..self }
    }
}

impl Figure {
    pub(crate) fn chart(name: impl Into<String>, title: impl Into<String>, chart: Chart) -> Self {
        Self { name: name.into(), title: title.into(), content: Content::Chart(chart) }
    }

    /// A heat map of `value(x, y)` across the box.
    pub(crate) fn map(
        name: String,
        title: String,
        grid: Grid,
        label: &'static str,
        value: impl Fn(usize, usize) -> f32,
    ) -> Self {
        let nodes = || (0..grid.side).step_by(grid.side.div_ceil(MAX_PIXELS));
        let rows = nodes().map(|y| nodes().map(|x| value(x, y)).collect()).collect();
        Self { name, title, content: Content::Map { box_size: grid.box_size, rows, label, is_error: false } }
    }

    /// Marks a map as showing an error, which is drawn in other colours than a field.
    pub(crate) fn of_error(mut self) -> Self {
        if let Content::Map { is_error, .. } = &mut self.content {
            *is_error = true;
        }
        self
    }

    pub(crate) fn is_map(&self) -> bool {
        matches!(self.content, Content::Map { .. })
    }

    pub(crate) fn png(&self) -> Result<Vec<u8>> {
        let (plots, layout) = match &self.content {
            Content::Chart(chart) => chart.draw(),
            Content::Map { box_size, rows, label, is_error } => {
                let colours = if *is_error { ColorMap::Cividis } else { ColorMap::Inferno };
                let map = Heatmap::new().with_data(rows.clone()).with_color_map(colours).with_cell_size(1.0);
                let plots = vec![Plot::Heatmap(map.with_x_range(0.0, *box_size).with_y_range(0.0, *box_size))];
                let layout = Layout::auto_from_plots(&plots).with_x_label("x [Mpc/h]").with_y_label("y [Mpc/h]");
                let layout = layout
                    .with_x_axis_max(*box_size)
                    .with_y_axis_max(*box_size)
                    .with_x_axis_min(0.0)
                    .with_y_axis_min(0.0);
                let layout = layout
                    .with_width(470.0)
                    .with_height(410.0)
                    .with_subtitle(*label)
                    .with_subtitle_size(14)
                    .with_show_grid(false)
                    .with_colorbar_tick_format(short_ticks());
                (plots, layout)
            }
        };
        kuva::render_to_raster(plots, layout.with_title(&self.title).with_title_size(16), 1.6).map_err(Error::Failed)
    }
}

fn short_ticks() -> TickFormat {
    TickFormat::Custom(Arc::new(|value| match (value * 1e9).round() / 1e9 {
        _ if value != 0.0 && !(1e-2..1e5).contains(&value.abs()) => format!("{value:.1e}").replace(".0e", "e"),
        rounded => format!("{rounded}"),
    }))
}

impl Chart {
    fn draw(&self) -> (Vec<Plot>, Layout) {
        let mut plots = Vec::new();
        let mut shown = Vec::<[f64; 4]>::new();
        // kuva's own logarithmic axis ends at 1e-10, so log₁₀ y is drawn on a linear axis.
        let height = |y: f64| if self.y.is_log { y.log10() } else { y };
        for Curve { label, colour, style, points } in &self.curves {
            let points = points
                .iter()
                .filter(|[x, ys @ ..]| self.x.can_show(*x) && ys.iter().all(|&y| self.y.can_show(y)))
                .collect_vec();
            let points =
                points.into_iter().map(|&[x, y, low, high]| [x, height(y), height(low), height(high)]).collect_vec();
            let column = |index: usize| points.iter().map(move |point| point[index]);
            let colour = COLOURS[colour % MAX_CURVES];
            let mut line =
                LinePlot::new().with_data(column(0).zip(column(1))).with_color(colour).with_stroke_width(1.8);
            if *style == Style::Dashed {
                line = line.with_dashed();
            }
            if !label.is_empty() {
                line = line.with_legend(label);
            }
            if points.iter().any(|point| point[2] < point[3]) {
                line = line.with_band(column(2), column(3));
            }
            if *style == Style::Dots || points.len() == 1 {
                let dots = ScatterPlot::new().with_data(column(0).zip(column(1))).with_color(colour).with_size(4.0);
                plots.push(Plot::Scatter(if *style == Style::Dots && !label.is_empty() {
                    dots.with_legend(label)
                } else {
                    dots
                }));
            }
            plots.extend((!points.is_empty() && *style != Style::Dots).then_some(Plot::Line(line)));
            shown.extend(points);
        }
        let xs = shown.iter().map(|point| point[0]).chain(self.verticals.iter().map(|line| line.0));
        let ys = shown
            .iter()
            .flat_map(|point| &point[1..])
            .copied()
            .chain(self.horizontals.iter().map(|line| height(line.0)));
        let [left, right] = axis_limits(self.x, xs);
        let [low, high] = axis_limits(Axis::default(), ys);
        let [low, high] = if self.y.is_log { [low.floor(), high.ceil()] } else { [low, high] };
        let mut layout = Layout::auto_from_plots(&plots).with_x_label(self.x.label).with_y_label(self.y.label);
        layout = layout.with_x_axis_min(left).with_x_axis_max(right).with_y_axis_min(low).with_y_axis_max(high);
        layout = layout.with_tick_format(short_ticks());
        layout.log_x = self.x.is_log;
        if self.y.is_log {
            let power = TickFormat::Custom(Arc::new(|exponent| format!("1e{}", exponent.round() as i32)));
            layout = layout.with_y_tick_step(((high - low) / 8.0).ceil()).with_y_tick_format(power);
        }
        let verticals = self.verticals.iter().map(|(x, label)| ReferenceLine::vertical(*x).with_label(label));
        let horizontals =
            self.horizontals.iter().map(|(y, label)| ReferenceLine::horizontal(height(*y)).with_label(label));
        for line in verticals.chain(horizontals) {
            layout = layout.with_reference_line(line.with_color("#555555"));
        }
        (plots, layout.with_width(760.0).with_height(420.0))
    }
}

/// The limits of an axis that shows `values` with a margin. They differ even if there is one value or none.
fn axis_limits(axis: Axis, values: impl Iterator<Item = f64>) -> [f64; 2] {
    let along = values.map(|value| if axis.is_log { value.log10() } else { value });
    let (low, high) = along.minmax().into_option().unwrap_or((0.0, 1.0));
    let margin = if axis.is_log { (0.04 * (high - low)).max(0.55 - (high - low) / 2.0) } else { 0.04 * (high - low) };
    let margin = if margin > 0.0 { margin } else { 0.1 * high.abs().max(1e-9) };
    [low - margin, high + margin].map(|end| if axis.is_log { 10f64.powf(end) } else { end })
}

/// The value that a map of the density shows.
pub(crate) fn log_density(density: f32) -> f32 {
    density.max(1e-4).log10()
}
